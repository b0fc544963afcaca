"""Pictures of runs, of tuning and of finite chains.

Each function returns a Matplotlib figure, and draws into ``figure=``, which may be a subfigure, if
one is given. Matplotlib is imported when the first picture is drawn.
"""

from jmcmc.interop.plots.mixing import convergence
from jmcmc.interop.plots.runs import autocorrelation, pairs, rank, trace, tuning
from jmcmc.interop.plots.states import chain_graph

__all__ = ["autocorrelation", "chain_graph", "convergence", "pairs", "rank", "trace", "tuning"]
