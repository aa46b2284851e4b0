"""Where results live: SQL, the artifact store and the MLflow mirror."""
