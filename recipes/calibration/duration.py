def calibration_seconds(*a):
    return 1


def rough_duration(s):
    return "1 s"
