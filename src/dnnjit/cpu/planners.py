"""Which planner takes each form."""

from collections.abc import Callable
from typing import Any

from dnnjit.cpu.contraction.plan import plan_contraction
from dnnjit.cpu.nest.plan import plan_nest
from dnnjit.cpu.schedule import Schedule
from dnnjit.forms.families import Contraction, Nest

PLANNERS: dict[type, Callable[[Schedule, Any], None]] = {Nest: plan_nest, Contraction: plan_contraction}
