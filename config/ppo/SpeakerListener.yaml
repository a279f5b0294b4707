# Two behaviors, speaker and listener, both with these settings.
default_settings:
  trainer_type: ppo
  hyperparameters:
    batch_size: 256
    buffer_size: 1024
    learning_rate: 3.0e-3
    num_epoch: 4
    lambd: 0.9
  network_settings:
    normalize: true
    hidden_units: 64
  reward_signals:
    extrinsic:
      gamma: 0.9
      strength: 0.1
  max_steps: 20000
  summary_freq: 2000
env_settings:
  env_path: pettingzoo:mpe2.simple_speaker_listener_v4
  num_envs: 8
