# The stand-in player's soccer scene, against its scripted team.
behaviors:
  Soccer:
    trainer_type: poca
    hyperparameters:
      batch_size: 512
      buffer_size: 4096
      learning_rate: 5.0e-4
      learning_rate_schedule: constant
      beta: 0.01
    network_settings:
      hidden_units: 256
      num_layers: 2
    max_steps: 5000000
    time_horizon: 64
    summary_freq: 60000
env_settings:
  env_path: rltrain-standin
  env_args:
  - --scene
  - soccer
  - --scripted-opponents
