# @package _global_
# Batch norm yields fp32 here, so amp.use_promote decides whether the ops after it stay in fp32.
amp:
  custom_black_list: [batch_norm]
