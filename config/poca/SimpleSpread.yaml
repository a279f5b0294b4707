behaviors:
  Spreader:
    trainer_type: poca
    hyperparameters:
      batch_size: 512
      buffer_size: 2048
      learning_rate: 3.0e-3
      beta: 0.005
      num_epoch: 4
      lambd: 0.9
    network_settings:
      normalize: true
      hidden_units: 64
    reward_signals:
      extrinsic:
        gamma: 0.9
        strength: 0.1
    max_steps: 160000
    summary_freq: 16000
env_settings:
  env_path: pettingzoo:mpe2.simple_spread_v4
  num_envs: 8
  agents:
    '*':
      group: 1
      reward: group
