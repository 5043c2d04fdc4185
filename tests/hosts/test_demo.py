import re

from nnjit import demo


def test_the_demos_cnn_learns_the_digits(monkeypatch, capsys):
    monkeypatch.setattr(demo, "EPOCHS", 3)  # an emulated epoch takes ten seconds
    assert demo.main("cpu") == 0
    [percent] = re.findall(r"held-out digits: ([\d.]+)%", capsys.readouterr().out)
    assert float(percent) > 90
