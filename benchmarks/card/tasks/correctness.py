"""The checks of `python -m nnjit check` and the demo, on the card."""

from benchmarks.card.outcome import Outcome, Status
from benchmarks.card.sizes import Sizes
from nnjit import check, demo


def check_kernel(name: str, sizes: Sizes) -> Outcome:
    covered = dict(check.checks("cuda", sizes.kernel_cases))[name]()
    if covered == check.DECLINED:
        return Outcome(Status.NOT_RUN, "the kernel declines every case on this card")
    return Outcome(Status.PASSED, covered)


def train_demo(sizes: Sizes) -> Outcome:
    accuracy, rate = demo.train("cuda", sizes.demo_epochs, sizes.demo_rows)
    if accuracy < sizes.demo_accuracy:
        return Outcome(Status.FAILED, f"an accuracy of {accuracy:.1%} is below {sizes.demo_accuracy:.0%}")
    return Outcome(Status.PASSED, f"accuracy {accuracy:.1%}, {rate:,.0f} samples a second")
