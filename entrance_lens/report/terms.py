"""The report's own glossary, and why a sample counts as wrong."""

from entrance_lens.analysis.claims.questions import window_names
from entrance_lens.analysis.naming import entrance_in_words, is_free
from entrance_lens.runs.store import Run, kind_of
from entrance_lens.tasks.countdown.parser import Reason

REASONS: dict[str, str] = {
    Reason.NO_ANSWER: "No final answer was found where the format expects one.",
    Reason.ABSTAINED: "It says that there is no solution, or declines to give one.",
    Reason.TOO_LARGE: "The answer is longer, or nested more deeply, than the verifier reads.",
    Reason.SYNTAX: "The answer is not a well-formed expression or list of steps.",
    Reason.ILLEGAL_OPERATOR: "It uses an operator other than + - * /.",
    Reason.UNARY_SIGN: "It puts a sign in front of a number, which the game does not allow.",
    Reason.WRONG_NUMBERS: "It does not use each given number exactly once.",
    Reason.DIVISION_BY_ZERO: "It divides by zero.",
    Reason.WRONG_ARITHMETIC: "A step's stated result is not its true one.",
    Reason.WRONG_VALUE: "The answer was read, and is not the right one.",
    Reason.TRUNCATED: "The length limit cut it off before an answer. It is not known to be wrong.",
    Reason.OUT_OF_CONTEXT: "It ran to the end of the model's context with no answer.",
    Reason.TIMEOUT: "The grader ran out of time. It is not known to be wrong.",
    Reason.GRADER_ERROR: "The grader failed. It is not known to be wrong.",
    Reason.NOT_VERIFIED: "The task has no verifier.",
}


def terms(run: Run) -> dict[str, str]:
    found = {
        "base, RL": "The checkpoints before and after reinforcement learning. A gap is the base's value minus RL's.",
        "pass@k": "The share of problems that k samples solve. pass@1 is accuracy.",
        "coverage@k": "The share of a problem's distinct solutions, ways to begin or spellings that k samples find. Where "
        "solutions cannot be listed, it is their number.",
        "entrance": f"Where a solution begins: {entrance_in_words(run)}. One way to write it is an opening.",
        "way to begin": "All the solutions with one opening. The paper calls it a family.",
        "distinct solution, spelling": "30 + 20 - 7 and 30 - (7 - 20) are two spellings of one distinct solution. "
        "Tables call a spelling a canonical solution.",
        "unknown": "A sample that is cut off or not graded. A change or an answer is stated only if it holds however "
        "such samples would end.",
    }
    if kind_of(run) == "scored":
        return found
    windows = window_names(run)
    found |= {
        "access, execution": "The chance of beginning with an opening, and of finishing it once it is forced.",
        "blend": "RL with some layers' weights moved a share alpha of the way back to the base's.",
        "late, the paper's window": f"Late is the last third, here {windows['late']}. The paper blends from 56% to 80% "
        f"of the depth, here {windows['paper']}. Blocks are numbered from 0.",
        "nats": "A difference in natural log-probability. One nat is a factor of 2.7.",
    }
    predicted = (
        "Computed from the exact probability of every solution, with no sampling. It differs a little from the "
        "sampled value."
    )
    return found if is_free(run) else found | {"predicted": predicted}
