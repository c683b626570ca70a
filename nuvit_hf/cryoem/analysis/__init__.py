"""From a finished reconstruction to clusters, trajectories, plots and a report."""
