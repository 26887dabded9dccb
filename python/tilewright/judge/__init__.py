"""The judge behind `tilewright judge`. The command is the public interface; these modules are not.

An entry passes through them in this order:

    static_check   reads the source (with `names` and `rules`), and may reject it
    grading        runs the `suite`, on the inputs and answers of `problems`
    workspace      copies its `own_files` to a scratch folder, and lists the `system` it may read
    process        starts a child, and lets it run only while the judge's clock does
    child          is that process: it enters the `sandbox`, whose seccomp filter is in `syscalls`
    worker         calls the entry there, under the eyes of `watch`
    report         turns the `results` into a verdict, files and a leaderboard

`devices` holds all that depends on the hardware.
"""
