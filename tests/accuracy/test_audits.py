"""A short run of `benchmarks.audits` on real data."""

import numpy as np

from benchmarks.audits import AuditTrial, load_banking_task


def test_audits_hold_their_promises_on_new_traffic(data_dir):
    rng = np.random.default_rng(0)
    trial = AuditTrial(load_banking_task(data_dir, rng), 0, rng)
    figures = np.array([figures for size, figures in trial.iter_audit_figures(10) if size == "600"])
    precision_rates, accepted_shares, interval_rates = figures.mean(axis=0)[:6].reshape(3, 2)
    assert min(*precision_rates, *interval_rates) >= 80
    assert accepted_shares.min() >= 48
