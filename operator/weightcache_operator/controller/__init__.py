"""The controller: kopf events feed one level-triggered reconcile for each cache."""
