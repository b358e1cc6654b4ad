"""Many runs: search space, study and launchers."""
