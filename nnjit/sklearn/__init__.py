"""Nets as scikit-learn estimators."""

from nnjit.support.extras import needed_for

with needed_for("nnjit.sklearn", install="scikit-learn"):
    from nnjit.sklearn.classifier import NetClassifier
    from nnjit.sklearn.regressor import NetRegressor

__all__ = ["NetClassifier", "NetRegressor"]
