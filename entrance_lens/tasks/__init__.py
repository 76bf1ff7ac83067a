"""Problems, prompts, verifiers, enumerated solutions and position roles. Nothing here loads torch."""
