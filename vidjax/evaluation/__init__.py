"""Evaluation metrics and the protocols that compute them."""

from vidjax.interfaces.evaluator import Evaluator, HostEvaluator, MeanReducer, Reducer, Table

__all__ = ["Evaluator", "HostEvaluator", "MeanReducer", "Reducer", "Table"]
