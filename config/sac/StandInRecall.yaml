behaviors:
  Cue:
    trainer_type: sac
    hyperparameters:
      batch_size: 128
      learning_rate: 3.0e-3
      steps_per_update: 16
      init_entcoef: 0.05
      tau: 0.02
    network_settings:
      hidden_units: 64
      memory:
        sequence_length: 8
        memory_size: 32
    max_steps: 16000
    summary_freq: 1600
env_settings:
  env_path: rltrain-standin
  env_args:
  - --scene
  - cue
  - --delay
  - '3'
