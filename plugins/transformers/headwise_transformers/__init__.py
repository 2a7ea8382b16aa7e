"""The engine that runs any model of transformers. `headwise_models.load` finds it, so it exports nothing."""
