"""Texts that calibrate a compiled model, and others that check it against the original."""

CALIBRATION = [
    "why does the upload fail?",
    "Tenants must give thirty days' notice in writing. The deposit ($1,250) is returned within two "
    "weeks, less the cost of any repairs.\nSee section 4.2 for exceptions.",
    "In a randomised trial of 412 patients, low-dose aspirin reduced platelet aggregation "
    "(p < 0.01), but had no effect on IL-6 expression or on mortality after five years. These "
    "results suggest that inflammation is regulated by another pathway.",
    "def retry(call, attempts=3):\n    for i in range(attempts):\n        yield call(timeout=2**i)",
    "The river town grew around a Roman bridge. After the fire of 1731 it was rebuilt in brick, "
    "and the railway, which came in 1858, made it the largest wool market in the north.",
    "Der Zug fährt um acht. Поезд уходит в восемь. 火车八点出发。",
]

CHECKS = [
    "Who Signed the Treaty?",
    "reset a forgotten password",
    "The proxy logs ERR_CONN_RESET when a peer hangs up. Raise max_retry_count, then restart it.",
    # Long enough to cross a sliding attention window, and to be cut by a short one.
    " ".join(
        f"On day {day} the crew measured {what}, and wrote the result in the log."
        for day, what in enumerate(["wind", "salinity", "the depth of the ice", "fuel"] * 4)
    ),
]
