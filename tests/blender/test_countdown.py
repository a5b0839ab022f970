from blender.countdown import Countdown


def test_a_report_is_due_once_in_its_interval_and_at_the_end():
    countdown = Countdown(100, report_seconds=5)
    steps = [(10, 3), (10, 3), (10, 3), (0, 9), (10, 1), (99, 1), (1, 9)]
    assert [countdown.advance(*step) for step in steps] == [False, True, False, False, True, True, False]
    assert countdown.done == 100


def test_skipped_work_shortens_the_time_left_without_raising_the_rate():
    countdown = Countdown(100, report_seconds=5)
    countdown.advance(20, seconds=10)
    countdown.skip(50)
    assert (countdown.per_second, countdown.seconds_left) == (2, 15)
