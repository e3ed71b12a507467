"""What people ask once a model compiles: is it as accurate, which chip is enough, what changed."""

from tosaic.questions.comparison import compare
from tosaic.questions.evaluation import evaluate
from tosaic.questions.exploration import explore

__all__ = ["compare", "evaluate", "explore"]
