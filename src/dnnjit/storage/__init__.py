"""The user's arrays and the library's own containers, and the engines whose memory holds them."""
