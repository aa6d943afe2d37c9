# The library model that is nearest to each PaddleClas architecture. For a family that families.yaml lists,
# changes.py turns it into that very architecture. For the others, it stands in as it is.
# `python -m benchmarks.paddleclas_models` checks every row.
#
# The published counts are those of PaddleClas (github.com/PaddlePaddle/PaddleClas, Apache-2.0), from
# README.md and the family pages in docs/zh_CN/models/ImageNet1k. Defaults and differences come from the
# definitions in ppcls/arch/backbone. ResNeSt200 and 269 were matched by count alone.
#
# A row is [library name, published millions, our parameters at 1000 classes, {settings of its own}].
# A row's settings replace its group's, but for args, which are merged.
#
#   source          timm, unless given. `paddleclas` means that the library has no such model: the row names
#                   the one that it is made from, and counts the result
#   size            the side of the images that it is meant for; 224 unless given
#   counted         what the published figure counts:
#                     statistics    parameters and batch-norm running statistics (the default)
#                     parameters    parameters only
#                     layers        as statistics, without tokens, position tables and layer scales
#                     without_qkv   as layers, without the query, key and value projection
#                     fused         the network for inference, with each block's branches merged
#                     wrongly       something else: the figure does not fit PaddleClas's own definition
#   difference      how the library's model is only a near match. Not counted as one: the distribution of
#                   fresh weights, the handling of image borders, a bias that a batch norm cancels, and
#                   dropout that scales down in evaluation where torch scales up in training.
#   legacy_norm     its batch norms are Paddle's older `BatchNorm`, which `use_sync_bn` passes over
#   mean_and_std    what PaddleClas's ImageNet config normalises each channel with, if not ImageNet's own
#   no_l2           parameters that the PaddleClas model itself exempts from the optimizer's regularizer
#   lr_multipliers  factors that the PaddleClas model itself puts on the learning rate

- family: ResNet
  legacy_norm: true
  args: &residual {zero_init_last: false}
  models:
    ResNet50: [resnet50, "25.61", 25557032]
    ResNet101: [resnet101, "44.65", 44549160]
    ResNet152: [resnet152, "60.34", 60192808]
    ResNet50_vc: [resnet50d, "25.63", 25576264, {args: {avg_down: false}, family: ResNet_vc}]
    ResNet50_vd: [resnet50d, "25.63", 25576264]
    ResNet101_vd: [resnet101d, "44.67", 44568392]
    ResNet152_vd: [resnet152d, "60.36", 60212040]
    ResNet200_vd: [resnet200d, "74.93", 74738504, {args: {layers: [3, 12, 48, 3]}}]

- family: BasicResNet
  legacy_norm: true
  args: *residual
  difference: The first block's shortcut is the identity, where PaddleClas by default has a 1x1 convolution.
  models:
    ResNet18: [resnet18, "11.70", 11689512]
    ResNet34: [resnet34, "21.81", 21797672]
    ResNet18_vd: [resnet18d, "11.72", 11708744]
    ResNet34_vd: [resnet34d, "21.84", 21816904]

- family: ResNeXt
  legacy_norm: true
  args: *residual
  models:
    ResNeXt50_32x4d: [resnext50_32x4d, "25.10", 25028904]
    ResNeXt50_64x4d: [resnext50_32x4d, "45.29", 45192488, {args: {cardinality: 64}}]
    ResNeXt101_32x4d: [resnext101_32x4d, "44.32", 44177704]
    ResNeXt101_64x4d: [resnext101_64x4d, "83.66", 83455272]
    ResNeXt152_32x4d: [resnext101_32x4d, "60.15", 59951400, {args: {layers: [3, 8, 36, 3]}}]
    ResNeXt152_64x4d: [resnext101_64x4d, "115.27", 114971944, {args: {layers: [3, 8, 36, 3]}}]
    ResNeXt50_vd_32x4d: [resnext50d_32x4d, "25.12", 25048136]
    ResNeXt50_vd_64x4d: [resnext50d_32x4d, "45.31", 45211720, {args: {cardinality: 64}}]
    ResNeXt101_vd_32x4d: [resnext50d_32x4d, "44.33", 44196936, {args: {layers: [3, 4, 23, 3]}}]
    ResNeXt101_vd_64x4d:
      [resnext50d_32x4d, "83.68", 83474504, {args: {layers: [3, 4, 23, 3], cardinality: 64}}]
    ResNeXt152_vd_32x4d: [resnext50d_32x4d, "60.17", 59970632, {args: {layers: [3, 8, 36, 3]}}]
    ResNeXt152_vd_64x4d:
      [resnext50d_32x4d, "115.29", 114991176, {args: {layers: [3, 8, 36, 3], cardinality: 64}}]
    ResNeXt101_32x8d_wsl: [resnext101_32x8d, "88.99", 88791336]
    ResNeXt101_32x16d_wsl: [resnext101_32x16d, "194.36", 194026792]
    ResNeXt101_32x32d_wsl: [resnext101_32x32d, "469.12", 468530472]
    ResNeXt101_32x48d_wsl: [resnext101_32x32d, "829.26", 828411176, {args: {base_width: 48}}]

- family: SENet
  legacy_norm: true
  args: *residual
  models:
    SE_ResNet50_vd: [resnet50d, "28.16", 28107256, {args: {block_args: {attn_layer: se}}}]
    SE_ResNeXt50_32x4d: [seresnext50_32x4d, "27.63", 27559896]
    SE_ResNeXt101_32x4d: [seresnext101_32x4d, "49.09", 48955416]
    SE_ResNeXt50_vd_32x4d: [seresnext50_32x4d, "27.76", 27687768, {args: {stem_type: deep, avg_down: true}}]
    SENet154_vd:
      [senet154, "122.03", 121737048, {args: {block_reduce_first: 1, down_kernel_size: 1, avg_down: true}}]

- family: SENet
  legacy_norm: true
  args: {zero_init_last: false, block_args: {attn_layer: se}}
  difference: >-
    The first block's shortcut is the identity, not a 1x1 convolution, and the first stage squeezes to 8
    channels, not 4.
  models:
    SE_ResNet18_vd: [resnet18d, "11.81", 11798856]
    SE_ResNet34_vd: [resnet34d, "22.00", 21979648]

- family: Res2Net
  legacy_norm: true
  args: *residual
  difference: The very first block does not chain its splits, and it average-pools the last of them.
  models:
    Res2Net50_26w_4s: [res2net50_26w_4s, "25.76", 25699120]
    Res2Net50_14w_8s: [res2net50_14w_8s, "25.12", 25059816]
    Res2Net50_vd_26w_4s: [res2net50d, "25.78", 25718352]
    Res2Net101_vd_26w_4s: [res2net101d, "45.35", 45225920]
    Res2Net200_vd_26w_4s: [res2net101d, "76.44", 76215536, {args: {layers: [3, 12, 48, 3]}}]

- family: ResNeSt
  legacy_norm: true
  args: *residual
  difference: The split attention's convolutions have biases.
  no_l2: ["*bn?", "conv1.[14]", "*.downsample.2"]
  models:
    ResNeSt50_fast_1s1x64d: [resnest50d_1s4x24d, "26.27", 26217896, {args: {cardinality: 1, base_width: 64}}]
    ResNeSt50: [resnest50d, "27.54", 27483240]
    ResNeSt101: [resnest101e, "48.40", 48275016, {size: 256}]
    ResNeSt200: [resnest200e, "70.41", 70201544, {size: 320}]
    ResNeSt269: [resnest269e, "111.23", 110929480, {size: 416}]

- family: RegNet
  legacy_norm: true
  args: *residual
  models:
    RegNetX_200MF: [regnetx_002, "2.74", 2684792, {counted: wrongly}]
    RegNetX_400MF: [regnetx_004, "5.19", 5157512]
    RegNetX_600MF: [regnetx_006, "6.23", 6196040]
    RegNetX_800MF: [regnetx_008, "7.30", 7259656]
    RegNetX_1600MF: [regnetx_016, "9.23", 9190136]
    RegNetX_3200MF: [regnetx_032, "15.36", 15296552]
    RegNetX_4GF: [regnetx_040, "22.16", 22118248, {counted: wrongly}]
    RegNetX_6400MF: [regnetx_064, "26.28", 26209256]
    RegNetX_8GF: [regnetx_080, "39.66", 39572648]
    RegNetX_12GF: [regnetx_120, "46.20", 46106056]
    RegNetX_16GF: [regnetx_160, "54.39", 54278536]
    RegNetX_32GF: [regnetx_320, "130.67", 107811560, {counted: wrongly}]

- family: RepVGG
  counted: fused
  models:
    RepVGG_A0: [repvgg_a0, "8.31", 9108968]
    RepVGG_A1: [repvgg_a1, "12.79", 14092264]
    RepVGG_A2: [repvgg_a2, "25.50", 28210600]
    RepVGG_B0: [repvgg_b0, "14.34", 15817960]
    RepVGG_B1: [repvgg_b1, "51.83", 57415016]
    RepVGG_B1g2: [repvgg_b1g4, "41.36", 45782376, {source: paddleclas}]
    RepVGG_B1g4: [repvgg_b1g4, "36.13", 39966056]
    RepVGG_B2: [repvgg_b2, "80.32", 89022376]
    RepVGG_B2g4: [repvgg_b2g4, "55.78", 61758376]
    RepVGG_B3: [repvgg_b3, "123.19", 123085288, {counted: statistics}]
    RepVGG_B3g4: [repvgg_b3g4, "83.93", 83825128, {counted: statistics}]
    RepVGG_D2se: [repvgg_d2se, "133.47", 133334836, {counted: statistics, size: 320}]

- family: DenseNet
  legacy_norm: true
  models:
    DenseNet121: [densenet121, "8.06", 7978856]
    DenseNet161: [densenet161, "28.90", 28681000]
    DenseNet169: [densenet169, "14.31", 14149480]
    DenseNet201: [densenet201, "20.24", 20013928]
    DenseNet264: [densenet201, "33.74", 33337704, {args: {block_config: [6, 12, 64, 48]}}]

- family: DPN
  legacy_norm: true
  args: {fc_act_layer: relu}
  difference: Its batch norms' epsilon is 0.001, not 1e-5.
  models:
    DPN68: [dpn68, "12.68", 12611602]
    DPN92: [dpn92, "37.79", 37668392]
    DPN98: [dpn98, "61.74", 61570728]
    DPN107: [dpn107, "87.13", 86917800]
    DPN131: [dpn131, "79.48", 79254504]

- family: DLA
  models:
    DLA34: [dla34, "15.76", 15742104]
    DLA46_c: [dla46_c, "1.31", 1301400]
    DLA46x_c: [dla46x_c, null, 1068440]
    DLA60: [dla60, "22.08", 22036632]
    DLA60x: [dla60x, "17.41", 17352344]
    DLA60x_c: [dla60x_c, "1.33", 1319832]
    DLA102: [dla102, "33.34", 33268888]
    DLA102x: [dla102x, "26.40", 26309272]
    DLA102x2: [dla102x2, "41.42", 41282200]
    DLA169: [dla169, "53.50", 53389720]

- family: HRNet
  legacy_norm: true
  models:
    HRNet_W18_C: [hrnet_w18, "21.35", 21299004]
    HRNet_W30_C: [hrnet_w30, "37.78", 37712220]
    HRNet_W32_C: [hrnet_w32, "41.30", 41232680]
    HRNet_W40_C: [hrnet_w40, "57.64", 57557160]
    HRNet_W44_C: [hrnet_w44, "67.16", 67064984]
    HRNet_W48_C: [hrnet_w48, "77.57", 77469864]
    HRNet_W64_C: [hrnet_w64, "128.18", 128059944]

- family: DarkNet
  args: *residual
  size: 256
  models:
    DarkNet53: [darknet53, "41.65", 41609928, {args: {act_layer: relu}, legacy_norm: true}]
    CSPDarkNet53: [cspdarknet53, "27.678", 27642184, {family: CSPDarkNet}]

- family: InceptionV3
  legacy_norm: true
  args: {drop_rate: 0.2}
  size: 299
  difference: Its batch norms' epsilon is 0.001, not 1e-5.
  models:
    InceptionV3: [inception_v3, "23.87", 23834568]

- family: InceptionV4
  legacy_norm: true
  args: {drop_rate: 0.2}
  size: 299
  difference: Some of its layers differ, and its batch norms' epsilon is 0.001, not 1e-5.
  models:
    InceptionV4: [inception_v4, "42.74", 42679816]

- family: GoogLeNet
  source: torchvision
  args: {dropout: 0.4}
  difference: It has batch norms, 3x3 kernels in place of the 5x5 ones, and no auxiliary heads.
  models:
    GoogLeNet: [googlenet, "11.54", 6624904]

# timm's xception41, 65 and 71 are the DeepLab design. The plain Xception65 and 71 have no counterpart.
- family: Xception
  legacy_norm: true
  args: {bn_momentum: 0.01}
  size: 299
  difference: It has no dropout before the pooling, and its last block is not dilated.
  models:
    Xception41_deeplab: [xception41, "27.08", 26969560]
    Xception65_deeplab: [xception65, "40.10", 39916312]

- family: Xception
  legacy_norm: true
  size: 299
  difference: >-
    Its separable convolutions run the depthwise step first and have one batch norm, not two, and its
    shortcuts have a batch norm.
  models:
    Xception41: [legacy_xception, "23.02", 22855952]

- family: AlexNet
  source: torchvision
  models:
    AlexNet: [alexnet, "61.10", 61100840]

- family: SqueezeNet
  source: torchvision
  models:
    SqueezeNet1_0: [squeezenet1_0, "1.25", 1248424]
    SqueezeNet1_1: [squeezenet1_1, "1.24", 1235496]

- family: VGG
  source: torchvision
  difference: Its convolutions have biases.
  models:
    VGG11: [vgg11, "132.86", 132863336]
    VGG13: [vgg13, "133.05", 133047848]
    VGG16: [vgg16, "138.35", 138357544]
    VGG19: [vgg19, "143.66", 143667240]

# The tf_ variants pad as PaddleClas does.
- family: EfficientNet
  legacy_norm: true
  args: {drop_path_rate: 0.2, bn_momentum: 0.01}
  models:
    EfficientNetB0: [tf_efficientnet_b0, "5.33", 5288548, {args: {drop_rate: 0.2}}]
    EfficientNetB1: [tf_efficientnet_b1, "7.86", 7794184, {args: {drop_rate: 0.2}, size: 240}]
    EfficientNetB2: [tf_efficientnet_b2, "9.18", 9109994, {args: {drop_rate: 0.3}, size: 260}]
    EfficientNetB3:
      [tf_efficientnet_b3, "12.324", 12233232, {args: {drop_rate: 0.3}, size: 300, counted: wrongly}]
    EfficientNetB4: [tf_efficientnet_b4, "19.47", 19341616, {args: {drop_rate: 0.4}, size: 380}]
    EfficientNetB5: [tf_efficientnet_b5, "30.56", 30389784, {args: {drop_rate: 0.4}, size: 456}]
    EfficientNetB6: [tf_efficientnet_b6, "43.27", 43040704, {args: {drop_rate: 0.5}, size: 528}]
    EfficientNetB7: [tf_efficientnet_b7, "66.66", 66347960, {args: {drop_rate: 0.5}, size: 600}]

- family: EfficientNetV2
  mean_and_std: [0.501960784, 0.501960784]
  args: {drop_rate: 0.1, drop_path_rate: 0.2}
  no_l2: ["*bn?", classifier.bias]
  models:
    EfficientNetV2_S: [tf_efficientnetv2_s, null, 21458488, {size: 384}]

- family: TinyNet
  legacy_norm: true
  args: {drop_rate: 0.2, drop_path_rate: 0.2, bn_momentum: 0.01, bn_eps: 0.001}
  difference: >-
    It has the same depth only if override_params.depth_trunc is round, as in PaddleClas's own configs.
  models:
    TinyNet_A: [tinynet_a, null, 6187972, {size: 192}]
    TinyNet_B: [tinynet_b, null, 3730562, {size: 188}]
    TinyNet_C: [tinynet_c, null, 2457234, {size: 184}]
    TinyNet_D: [tinynet_d, null, 2338446, {size: 152}]
    TinyNet_E: [tinynet_e, null, 2042972, {size: 106}]

- family: MixNet
  models:
    MixNet_S: [mixnet_s, "4.167", 4134606]
    MixNet_M: [mixnet_m, "5.065", 5014382, {counted: wrongly}]
    MixNet_L: [mixnet_l, "7.384", 7329252]

- family: ReXNet
  models:
    ReXNet_1_0: [rexnet_100, "4.84", 4796873]
    ReXNet_1_3: [rexnet_130, "7.61", 7557091]
    ReXNet_1_5: [rexnet_150, "9.79", 9728593]
    ReXNet_2_0: [rexnet_200, "16.45", 16366620]
    ReXNet_3_0: [rexnet_300, "34.83", 34708792]

- family: MobileNetV1
  legacy_norm: true
  source: paddleclas
  args: {act_layer: relu}
  models:
    MobileNetV1_x0_25: [mobilenetv1_100, "0.48", 470072]
    MobileNetV1_x0_5: [mobilenetv1_100, "1.34", 1331592]
    MobileNetV1_x0_75: [mobilenetv1_100, "2.60", 2585560]
    MobileNetV1: [mobilenetv1_100, "4.25", 4231976]

- family: MobileNetV2
  legacy_norm: true
  source: paddleclas
  models:
    MobileNetV2_x0_25: [mobilenetv2_100, "1.53", 1517392]
    MobileNetV2_x0_5: [mobilenetv2_100, "1.98", 1965736]
    MobileNetV2_x0_75: [mobilenetv2_100, "2.65", 2628592]
    MobileNetV2: [mobilenetv2_100, "3.54", 3505960]
    MobileNetV2_x1_5: [mobilenetv2_100, "6.90", 6852712]
    MobileNetV2_x2_0: [mobilenetv2_100, "11.33", 11262312]

- family: MobileNetV3
  legacy_norm: true
  source: paddleclas
  no_l2: ["*bn?"]
  models:
    MobileNetV3_small_x0_35: [mobilenetv3_small_100, "1.67", 1665954]
    MobileNetV3_small_x0_5: [mobilenetv3_small_100, "1.91", 1902536]
    MobileNetV3_small_x0_75: [mobilenetv3_small_100, "2.38", 2375106]
    MobileNetV3_small_x1_0: [mobilenetv3_small_100, "2.95", 2939958]
    MobileNetV3_small_x1_25: [mobilenetv3_small_100, "3.64", 3627370]
    MobileNetV3_large_x0_35: [mobilenetv3_large_100, "2.11", 2104328]
    MobileNetV3_large_x0_5: [mobilenetv3_large_100, "2.69", 2673422]
    MobileNetV3_large_x0_75: [mobilenetv3_large_100, "3.93", 3912248]
    MobileNetV3_large_x1_0: [mobilenetv3_large_100, "5.50", 5480206]
    MobileNetV3_large_x1_25: [mobilenetv3_large_100, "7.47", 7443308]

- family: MobileNetV4
  legacy_norm: true
  counted: parameters
  no_l2: ["*bn*", "*norm*"]
  models:
    MobileNetV4_conv_small: [mobilenetv4_conv_small, "3.77", 3774024]
    MobileNetV4_conv_medium: [mobilenetv4_conv_medium, "9.72", 9715512, {size: 256}]
    MobileNetV4_conv_large: [mobilenetv4_conv_large, "32.59", 32590864, {size: 384}]

- family: MobileNetV4
  legacy_norm: true
  counted: parameters
  no_l2: ["*bn*", "*norm*"]
  difference: Attention is scaled by the width of one head, not of all heads.
  models:
    MobileNetV4_hybrid_medium: [mobilenetv4_hybrid_medium, "11.07", 11074648]
    MobileNetV4_hybrid_large: [mobilenetv4_hybrid_large, "37.76", 37764624, {size: 384}]

- family: PPLCNet
  source: paddleclas
  no_l2: ["*bn?"]
  models:
    PPLCNet_x0_25: [lcnet_100, "1.52", 1521184]
    PPLCNet_x0_35: [lcnet_100, "1.65", 1643090]
    PPLCNet_x0_5: [lcnet_100, "1.89", 1879576]
    PPLCNet_x0_75: [lcnet_100, "2.37", 2357008]
    PPLCNet_x1_0: [lcnet_100, "2.96", 2952520]
    PPLCNet_x1_5: [lcnet_100, "4.52", 4499832]
    PPLCNet_x2_0: [lcnet_100, "6.54", 6521512]
    PPLCNet_x2_5: [lcnet_100, "9.04", 9017560]

- family: ShuffleNetV2
  legacy_norm: true
  source: torchvision
  models:
    ShuffleNetV2_x0_25: [shufflenet_v2_x0_5, "0.61", 603688, {source: paddleclas}]
    ShuffleNetV2_x0_33: [shufflenet_v2_x0_5, "0.65", 647272, {source: paddleclas}]
    ShuffleNetV2_x0_5: [shufflenet_v2_x0_5, "1.37", 1366792]
    ShuffleNetV2_x1_0: [shufflenet_v2_x1_0, "2.29", 2278604]
    ShuffleNetV2_x1_5: [shufflenet_v2_x1_5, "3.53", 3503624]
    ShuffleNetV2_x2_0: [shufflenet_v2_x2_0, "7.40", 7393996, {counted: wrongly}]
    ShuffleNetV2_swish:
      [shufflenet_v2_x1_0, "2.29", 2278604, {difference: "Its activation is ReLU, not swish."}]

- family: GhostNet
  legacy_norm: true
  no_l2: ["*bn1", "*.bn_dw", "*.primary_conv.1", "*.cheap_operation.1", "*.shortcut.[13]"]
  difference: >-
    The head's hidden layer has a bias in place of a batch norm, and the gates are hard sigmoids, not clips to
    [0, 1], with widths rounded to multiples of 4.
  models:
    GhostNet_x0_5: [ghostnet_050, "2.60", 2587292]
    GhostNet_x1_0: [ghostnet_100, "5.21", 5182508]
    GhostNet_x1_3: [ghostnet_130, "7.38", 7358820]

- family: PPHGNet
  no_l2: ["*.bn"]
  models:
    PPHGNet_tiny: [hgnet_tiny, "14.75", 14735864]
    PPHGNet_small: [hgnet_small, "24.38", 24360872]
    PPHGNet_base: [hgnet_base, "71.62", 71578184, {args: {drop_rate: 0.2}}]

- family: AffinePPHGNetV2
  no_l2: ["*.bn"]
  lr_multipliers: {"*.lab": 0.01, head.last_conv.2: 0.01}
  models:
    PPHGNetV2_B0: [hgnetv2_b0, null, 5996550]
    PPHGNetV2_B1: [hgnetv2_b1, null, 6343158]
    PPHGNetV2_B2: [hgnetv2_b2, null, 11221356]
    PPHGNetV2_B3: [hgnetv2_b3, null, 16292216]

- family: PPHGNetV2
  no_l2: ["*.bn"]
  models:
    PPHGNetV2_B4: [hgnetv2_b4, null, 19796680]
    PPHGNetV2_B5: [hgnetv2_b5, null, 39569064]
    PPHGNetV2_B6: [hgnetv2_b6, null, 75256776]

- family: FasterNet
  difference: Its first batch norm has a momentum of 0.1, not 0.9.
  counted: parameters
  models:
    FasterNet_T0: [fasternet_t0, "3.9", 3905500]
    FasterNet_T1: [fasternet_t1, "7.6", 7595368]
    FasterNet_T2: [fasternet_t2, "15.0", 14982888]
    FasterNet_S: [fasternet_s, "31.1", 31181032]
    FasterNet_M: [fasternet_m, "53.5", 53521464]
    FasterNet_L: [fasternet_l, "93.4", 93465192]

- family: StarNet
  counted: parameters
  models:
    StarNet_S1: [starnet_s1, "2.9", 2869168]
    StarNet_S2: [starnet_s2, "3.7", 3682024]
    StarNet_S3: [starnet_s3, "5.8", 5750792]
    StarNet_S4: [starnet_s4, "7.5", 7482728]

- family: ConvNeXt
  counted: layers
  models:
    ConvNeXt_tiny: [convnext_tiny, "28.583", 28589128]
    ConvNeXt_small: [convnext_small, "50.210", 50223688]
    ConvNeXt_base_224: [convnext_base, "88.573", 88591464]
    ConvNeXt_base_384: [convnext_base, "88.573", 88591464, {size: 384}]
    ConvNeXt_large_224: [convnext_large, "197.740", 197767336]
    ConvNeXt_large_384: [convnext_large, "197.740", 197767336, {size: 384}]

- family: ViT
  counted: layers
  mean_and_std: [0.5, 0.5]
  models:
    ViT_base_patch16_224: [vit_base_patch16_224, "86.42", 86567656]
    ViT_base_patch16_384: [vit_base_patch16_384, "86.42", 86859496, {size: 384}]
    ViT_base_patch32_384: [vit_base_patch32_384, "88.19", 88297192, {size: 384}]
    ViT_large_patch16_224: [vit_large_patch16_224, "304.12", 304326632]
    ViT_large_patch16_384: [vit_large_patch16_384, "304.12", 304715752, {size: 384}]
    ViT_large_patch32_384: [vit_large_patch32_384, "306.48", 306632680, {size: 384}]

- family: ViT
  counted: layers
  models:
    DeiT_tiny_patch16_224: [deit_tiny_patch16_224, "5.68", 5717416]
    DeiT_small_patch16_224: [deit_small_patch16_224, "21.97", 22050664]
    DeiT_base_patch16_224: [deit_base_patch16_224, "86.42", 86567656]
    DeiT_base_patch16_384: [deit_base_patch16_384, "86.42", 86859496, {size: 384}]
    DeiT_tiny_distilled_patch16_224: [deit_tiny_distilled_patch16_224, "5.87", 5910800]
    DeiT_small_distilled_patch16_224: [deit_small_distilled_patch16_224, "22.36", 22436432]
    DeiT_base_distilled_patch16_224: [deit_base_distilled_patch16_224, "87.18", 87338192]
    DeiT_base_distilled_patch16_384: [deit_base_distilled_patch16_384, "87.18", 87630032, {size: 384}]

- family: ViT
  counted: layers
  mean_and_std: [0.5, 0.5]
  args: {embed_dim: 768, depth: 8, num_heads: 8, mlp_ratio: 3, qkv_bias: false}
  difference: Attention is scaled by the width of one head, not of all heads, and the norms' epsilon is 1e-6.
  models:
    ViT_small_patch16_224: [vit_small_patch16_224, "48.60", 48754408]

- family: Swin
  counted: layers
  difference: It does not shift the windows of a stage that one window covers.
  models:
    SwinTransformer_tiny_patch4_window7_224:
      [swin_tiny_patch4_window7_224, "28.26", 28288354, {args: {drop_path_rate: 0.2}}]
    SwinTransformer_small_patch4_window7_224:
      [swin_small_patch4_window7_224, "49.56", 49606258, {args: {drop_path_rate: 0.3}}]
    SwinTransformer_base_patch4_window7_224:
      [swin_base_patch4_window7_224, "87.70", 87768224, {args: {drop_path_rate: 0.5}}]
    SwinTransformer_base_patch4_window12_384:
      [swin_base_patch4_window12_384, "87.70", 87903584, {args: {drop_path_rate: 0.5}, size: 384}]
    SwinTransformer_large_patch4_window7_224: [swin_large_patch4_window7_224, "196.43", 196532476]
    SwinTransformer_large_patch4_window12_384:
      [swin_large_patch4_window12_384, "196.43", 196735516, {size: 384}]

- family: SwinV2
  counted: without_qkv
  args: {drop_path_rate: 0.2}
  size: 256
  models:
    SwinTransformerV2_tiny_patch4_window8_256: [swinv2_tiny_window8_256, "21.9", 28347154]
    SwinTransformerV2_tiny_patch4_window16_256: [swinv2_tiny_window16_256, "21.9", 28347154]
    SwinTransformerV2_small_patch4_window8_256:
      [swinv2_small_window8_256, "37.9", 49728418, {args: {drop_path_rate: 0.3}}]
    SwinTransformerV2_small_patch4_window16_256:
      [swinv2_small_window16_256, "37.9", 49728418, {args: {drop_path_rate: 0.3}}]
    SwinTransformerV2_base_patch4_window8_256:
      [swinv2_base_window8_256, "67.0", 87918816, {args: {drop_path_rate: 0.5}}]
    SwinTransformerV2_base_patch4_window16_256:
      [swinv2_base_window16_256, "67.0", 87918816, {args: {drop_path_rate: 0.5}}]
    SwinTransformerV2_base_patch4_window24_384:
      [swinv2_base_window12to24_192to384, "67.0", 87918816, {size: 384}]
    SwinTransformerV2_large_patch4_window16_256: [swinv2_large_window12to16_192to256, "149.6", 196739932]
    SwinTransformerV2_large_patch4_window24_384:
      [swinv2_large_window12to24_192to384, "149.6", 196739932, {size: 384}]

- family: Twins
  no_l2: [pos_block]
  models:
    pcpvt_small: [twins_pcpvt_small, "24.06", 24106216, {counted: wrongly}]
    pcpvt_base: [twins_pcpvt_base, "43.83", 43828456]
    pcpvt_large: [twins_pcpvt_large, "60.99", 60989672]
    alt_gvt_small: [twins_svt_small, "24.06", 24060776]
    alt_gvt_base: [twins_svt_base, "56.07", 56070952]
    alt_gvt_large: [twins_svt_large, "99.27", 99271400]

- family: PVTV2
  models:
    PVT_V2_B0: [pvt_v2_b0, "3.7", 3666760]
    PVT_V2_B1: [pvt_v2_b1, "14.0", 14009000]
    PVT_V2_B2: [pvt_v2_b2, "25.4", 25362856]
    PVT_V2_B2_Linear: [pvt_v2_b2_li, "22.6", 22553512]
    PVT_V2_B3: [pvt_v2_b3, "45.2", 45238696]
    PVT_V2_B4: [pvt_v2_b4, "62.6", 62556072]
    PVT_V2_B5: [pvt_v2_b5, "82.0", 81956008]

- family: TNT
  mean_and_std: [0.5, 0.5]
  counted: layers
  models:
    TNT_small: [tnt_s_patch16_224, "23.69", 23768584]
    TNT_base: [tnt_b_patch16_224, "65.30", 65428680]

- family: LeViT
  counted: layers
  args: {distilled: false}
  no_l2: ["*.attention_biases"]
  models:
    LeViT_128S: [levit_128s, "7.42", 7391290]
    LeViT_128: [levit_128, "8.87", 8828168]
    LeViT_192: [levit_192, "10.61", 10561301]
    LeViT_256: [levit_256, "18.45", 18379852]
    LeViT_384: [levit_384, "38.45", 38358300, {args: {drop_path_rate: 0.1}}]

- family: NextViT
  models:
    NextViT_small_224: [nextvit_small, "31.80", 31763368]
    NextViT_base_224: [nextvit_base, "44.88", 44818856]
    NextViT_large_224: [nextvit_large, "57.95", 57874344]
    NextViT_small_384: [nextvit_small, "31.80", 31763368, {size: 384}]
    NextViT_base_384: [nextvit_base, "44.88", 44818856, {size: 384}]
    NextViT_large_384: [nextvit_large, "57.95", 57874344, {size: 384}]

- family: MobileViT
  args: {drop_rate: 0.1}
  size: 256
  difference: >-
    Its transformer blocks lack PaddleClas's dropout of 0.1, and the norms after them have an epsilon of 1e-5,
    not 1e-6.
  models:
    MobileViT_XXS: [mobilevit_xxs, "1.28", 1272024]
    MobileViT_XS: [mobilevit_xs, "2.33", 2317848]
    MobileViT_S: [mobilevit_s, "5.59", 5578632]

- family: MobileViTV2
  mean_and_std: [0.0, 1.0]
  counted: parameters
  size: 256
  models:
    MobileViTV2_x0_5: [mobilevitv2_050, "1.37", 1370593]
    MobileViTV2_x1_0: [mobilevitv2_100, "4.90", 4901841]
    MobileViTV2_x1_5: [mobilevitv2_150, "10.60", 10594753]
    MobileViTV2_x2_0: [mobilevitv2_200, "18.45", 18449329]
