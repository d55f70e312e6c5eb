"""Single calls: their routing, their memo, and the settings that they run under."""
