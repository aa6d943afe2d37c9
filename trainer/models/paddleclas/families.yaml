# The families that `model=paddleclas` builds. Each has been compared with logits recorded from PaddleClas, by
# `python -m benchmarks.paddleclas_recordings`. List no family without that.
#
#   outer, inner  the parts of PaddleClas's tensor names: the first, and the later ones. They stand in the
#                 order in which our model declares those layers. N is any number, and | joins equals
#   apart         globs of PaddleClas's names and of ours, for layers that our model declares elsewhere
#   one_size      a model takes only the image size that it was built for
#   file          the name of the published weights, if it is not `NAME_pretrained`
#   files         the exceptions to that. Null means that none are published

ResNet:
  outer: stem blocks fc
  inner: conv bn convN short
  file: legendary_models/{}_pretrained

ResNet_vc:
  outer: convN_N bb_N_N out
  inner: _conv _batch_norm convN short

BasicResNet:
  outer: stem blocks fc
  inner: conv bn convN short
  file: legendary_models/{}_pretrained

ResNeXt:
  files: {ResNeXt101_32x16d_wsl: ResNeXt101_32x16_wsl_pretrained}
  outer: convN_N conv bb_N_N out _conv_stem _convN_N _out
  inner: _conv _batch_norm convN short _bn _convN _short

SENet:
  outer: convN_N conv bb_N_N out
  inner: _conv _batch_norm convN scale squeeze excitation short

RegNet:
  outer: conv sN_bN out
  inner: _conv _batch_norm convN short

RepVGG:
  outer: stageN linear
  inner: rbr_identity rbr_dense conv bn rbr_NxN se down up

DenseNet:
  outer: convN_func db_conv_N tr_convN_blk batch_norm out
  inner: _conv _batch_norm convN_N bn_ac_funcN conv_ac_func
  apart:
    "tr_*": "features.transition*"

DPN:
  outer: convN_x_N_func dpnN convN_x_x_bn out
  inner: _conv _batch_norm cNxN_w_func cNxN_a_func cNxN_b_func cNxN_c_func

DLA:
  outer: base_layer levelN fc
  inner: project treeN convN bnN root conv bn

HRNet:
  outer: conv_layerN_N layerN conv_trN_N st2 conv_tr2 st3 conv_tr3 st4 last_cls cls_head_conv_list conv_last
    fc
  inner: conv bn convN conv_down stage_func_list basic_block_list fuse_func residual_func_list func_list
  file: legendary_models/{}_pretrained

DarkNet:
  outer: _convN _basic_block_N _downsample_N _out
  inner: _conv _bn _convN
  apart:
    "_downsample*": "stages.[1-4].conv_down.*"

CSPDarkNet:
  outer: stem stages fc
  inner: convN conv bn conv_down conv_exp blocks conv_transition_b conv_transition

InceptionV3:
  outer: inception_stem inception_block_list fc
  inner: conv bn conv_1a_3x3 conv_2a_3x3 conv_2b_3x3 conv_3b_1x1 conv_4a_3x3 branchNxN branchNxN_N
    branchNxNxN_N branchNxN_Na branchNxN_Nb branchNxNdbl_N branchNxNdbl_Na branchNxNdbl_Nb branch_pool_conv
  file: legendary_models/{}_pretrained

AlexNet:
  outer: _convN _fcN
  inner: _conv

SqueezeNet:
  outer: _conv _convN
  inner: _conv _conv_pathN

VGG:
  outer: conv_block_N fcN
  inner: convN
  file: legendary_models/{}_pretrained

EfficientNet:
  outer: _ef _conv _fc
  inner: _conv_stem _conv _bn _blocks|block _ecn _dcn _se _convN _pcn

EfficientNetV2:
  outer: _stem _blocks _head _fc
  inner: _conv_stem _conv _norm _expand_conv _depthwise_conv _se _project_conv _normN _se_reduce _se_expand
    _conv_head

MixNet:
  outer: features output
  inner: init_block exp_conv conv1 conv bn se conv2 stageN unitN final_block

ReXNet:
  outer: features output
  inner: out fc

MobileNetV1:
  outer: conv blocks fc
  inner: conv bn depthwise_conv pointwise_conv
  file: legendary_models/{}_pretrained

MobileNetV2:
  outer: convN out
  inner: _conv _batch_norm _first_block _expand_conv _bottleneck_conv _linear_conv convN_N

MobileNetV3:
  outer: conv blocks last_second_conv last_conv fc
  inner: conv bn expand_conv bottleneck_conv mid_se linear_conv convN
  file: legendary_models/{}_pretrained

MobileNetV4:
  outer: conv_stem blocks conv_head classifier
  inner: conv bn conv_exp conv_pwl dw_start pw_exp dw_mid pw_proj layer_scale gamma norm query_proj
    key_down_proj key_proj value_down_proj value_proj proj
  file: legendary_models/{}_pretrained

PPLCNet:
  outer: convN blocksN last_conv fc
  inner: conv bn dw_conv se pw_conv convN
  file: legendary_models/{}_pretrained

ShuffleNetV2:
  outer: _convN N_N _last_conv _fc
  inner: _conv _batch_norm _conv_dw_1 _conv_linear_1 _conv_pw_N _conv_dw_N _conv_linear_N _conv_pw _conv_dw
    _conv_linear

PPHGNet:
  outer: stem stages last_conv fc
  inner: conv bn downsample blocks layers aggregation_conv att
  file: legendary_models/{}_pretrained
  files: {PPHGNet_base: null}

AffinePPHGNetV2:
  outer: stem stages last_conv lab fc
  inner: stem1 stem2a stem2b stem3 stem4 downsample blocks layers aggregation_squeeze_conv
    aggregation_excitation_conv convN conv bn lab scale
  file: legendary_models/{}_ssld_pretrained

PPHGNetV2:
  outer: stem stages last_conv fc
  inner: stem1 stem2a stem2b stem3 stem4 downsample blocks layers aggregation_squeeze_conv
    aggregation_excitation_conv convN conv bn
  file: legendary_models/{}_ssld_pretrained

FasterNet:
  outer: patch_embed stages avgpool_pre_head head
  inner: proj norm blocks mlp spatial_mixing partial_convN reduction
  apart:
    "stages.?.reduction.* stages.?.norm.*": "*.downsample.*"

StarNet:
  outer: stem stages norm head
  inner: conv bn dwconv fN g dwconvN

ConvNeXt:
  outer: downsample_layers stages norm head
  inner: gamma dwconv norm pwconvN
  apart:
    "downsample_layers.*": "stem.* *.downsample.*"

ViT:
  one_size: true
  outer: cls_token pos_embed dist_token patch_embed blocks norm head head_dist
  inner: qkv proj normN attn mlp fcN

Swin:
  files:
    SwinTransformer_large_patch4_window7_224:
      legendary_models/SwinTransformer_large_patch4_window7_224_22kto1k_pretrained
    SwinTransformer_large_patch4_window12_384:
      legendary_models/SwinTransformer_large_patch4_window12_384_22kto1k_pretrained
  one_size: true
  outer: patch_embed layers norm head
  inner: qkv proj norm blocks normN attn relative_position_bias_table mlp fcN downsample reduction
  file: legendary_models/{}_pretrained

Twins:
  outer: patch_embeds blocks pos_block norm head
  inner: norm1 attn qkv q kv proj sr norm norm2 mlp fcN
  apart:
    "pos_block.*": "pos_block.*"

PVTV2:
  outer: patch_embedN blockN normN head
  inner: norm1 attn q kv proj sr norm norm2 mlp fc1 dwconv fc2
  apart:
    "patch_embed*": "patch_embed.* *.downsample.*"
    "norm*": "stages.?.norm.*"

TNT:
  one_size: true
  outer: cls_token patch_pos pixel_pos pixel_embed norm1_proj proj norm2_proj blocks norm head
  inner: attn_in mlp_in qk v proj norm_in norm_mlp_in fcN norm1_proj norm2_proj norm_out attn_out norm_mlp mlp

LeViT:
  one_size: true
  outer: patch_embed blocks head
  inner: c bn m attention_biases qkv kv q proj l

NextViT:
  outer: stem features norm proj_head
  inner: conv patch_embed norm1 e_mhsa group_convNxN projection mhca norm mlp convN q k v proj norm2

MobileViTV2:
  outer: conv_N layer_N classifier
  inner: conv norm block exp_NxN conv_NxN red_NxN local_rep global_rep pre_norm_attn qkv_proj out_proj
    pre_norm_ffn conv_proj fc
