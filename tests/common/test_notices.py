import warnings

from hf_copt.common.notices import show_warnings_plainly


def test_a_warning_is_one_line_of_text_with_no_source(monkeypatch):
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)  # restores it afterwards
    warning = UserWarning("No calibration.\n   Run \x1b[31mcalibrate."), UserWarning, __file__, 1
    show_warnings_plainly("hf-copt ask")
    assert warnings.formatwarning(*warning) == "hf-copt ask: warning: No calibration. Run \\x1b[31mcalibrate.\n"
