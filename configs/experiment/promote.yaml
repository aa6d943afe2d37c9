# @package _global_
# Shows what amp.use_promote does: batch norm runs in fp32, and the key decides whether the ops after it do.
amp:
  custom_black_list: [batch_norm]
