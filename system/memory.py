"""How much memory there is to plan with, and how often it had to be paged in."""

import sys

from mxtile.system.control_groups import memory_headrooms


def memory_bytes() -> int:
    """The machine's available memory, or less under the limit of a container or control group."""
    import psutil

    return min([psutil.virtual_memory().available, *memory_headrooms()])


def page_faults(*, of_children: bool = False) -> int:
    """The page faults so far of this process, or of its children that have ended."""
    if sys.platform == "win32":
        import psutil

        from mxtile.system.windows.jobs import Job

        return Job.page_faults if of_children else psutil.Process().memory_info().num_page_faults
    else:
        import resource

        usage = resource.getrusage(resource.RUSAGE_CHILDREN if of_children else resource.RUSAGE_SELF)
        return usage.ru_minflt + usage.ru_majflt
