"""A study's tables, figures and comparisons, from its run folders alone."""


def main(arguments: list[str]) -> None:
    # `sweep` reads this package's settings, and should not wait for SciPy and Matplotlib.
    from fl_lightning.study.report import command

    command.main(arguments)
