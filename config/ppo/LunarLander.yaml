# Needs gymnasium[box2d].
behaviors:
  LunarLander:
    trainer_type: ppo
    hyperparameters:
      batch_size: 256
      buffer_size: 4096
      learning_rate: 2.0e-3
      beta: 0.01
      lambd: 0.98
      num_epoch: 4
      max_grad_norm: 0.5
    network_settings:
      normalize: true
      hidden_units: 64
    reward_signals:
      extrinsic:
        gamma: 0.999
        strength: 0.02
    max_steps: 500000
    summary_freq: 50000
    time_horizon: 256
env_settings:
  env_path: gym:LunarLander-v3
  num_envs: 16
