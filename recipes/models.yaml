# What each GPU model is known to do. docs/reference/recipes.md says which limits follow from these figures.
#
# Each figure stands under its provenance:
#   measured      by gpuwb on that model; none is yet
#   second_hand   from a published table that is not the vendor's datasheet
#   inferred      worked out from this model's other figures, or from a related model's
#   recalled      unchecked
# A limit on a peak that is inferred or recalled only warns.
#
# fp64 ... fp8, int8      peak dense TFLOPS or TOPS. From stas00/ml-engineering, gmasse/gpu-specs, glennklockwood.com,
#                         AnandTech (MI210, MI250), the press (H20) and reprints of NVIDIA's datasheets
# memory_gib, memory_gb_s nominal size and peak bandwidth; the same tables
# nvlinks                 NVLinks or XGMI links, only for models that are always sold on a baseboard; the same tables
# cube_mesh               1 where a board of eight links each GPU to only four of the others
# gemm_percent            the lowest published 16-bit GEMM rate of the model's class, in percent of the peak. From
#                         stas00/ml-engineering, zzc0721/torch-performance-test-data, mag-/gpu_benchmark, CUTLASS issue 956,
#                         NVIDIA's forum thread 264462 and the targets in ROCmValidationSuite's gst_single.conf
# gemm_warn_percent,      about 70% and 45% of that, since short runs and best shapes overstate a continuous load.
# gemm_fail_percent       25 and 15 unless given
# copy_floor_gb_s,        DCGM's nvvs/diag-skus.yaml.in, less its mistyped floors for the A100 SXM 40GB and H200.
# least_lanes             It accepts one PCIe lane on the GH200, GB200 and B300
# peer_floor_gb_s         Azure's node health checks; only where every pair has a direct link. An inferred one is a
#                         related model's, scaled by the speed of the links
# all_reduce_gb_s         the bus bandwidth of a board of eight. Azure's node health checks; stas00/ml-engineering (B200)
# power_w                 the default power limit, for the simulator and for a driver that does not give it
# pcie_generation,        for the simulator; a real GPU is asked
# ecc_by_default
# also                    other names that drivers and node labels give the same model
#
# An MI250 shows as two devices, so its figures are those of one die. The B300's int8 is reported to be far slower than
# its fp8, so it has no figure.

Tesla P4:
  second_hand: {memory_gib: 8, memory_gb_s: 192, fp32: 5.5, pcie_generation: 3, least_lanes: 16,
    copy_floor_gb_s: 123.75}
  recalled: {fp64: 0.17, power_w: 75}
Tesla P100-PCIE-16GB:
  also: [nvidia-tesla-p100]
  second_hand: {memory_gib: 16, memory_gb_s: 732, fp64: 4.7, fp32: 9.3, fp16: 18.7, power_w: 250, pcie_generation: 3,
    least_lanes: 16}
Tesla V100-PCIE-16GB:
  second_hand: {memory_gib: 16, memory_gb_s: 900, fp64: 7, fp32: 14, fp16: 112, power_w: 250, pcie_generation: 3}
  recalled: {least_lanes: 16}
Tesla V100-PCIE-32GB:
  second_hand: {memory_gib: 32, memory_gb_s: 900, fp64: 7, fp32: 14, fp16: 112, power_w: 250, pcie_generation: 3}
  recalled: {least_lanes: 16}
Tesla V100-SXM2-16GB:
  also: [nvidia-tesla-v100]
  second_hand: {memory_gib: 16, memory_gb_s: 900, fp64: 7.8, fp32: 15.7, fp16: 125, power_w: 300, nvlinks: 6}
  recalled: {pcie_generation: 3, least_lanes: 16, cube_mesh: 1}
Tesla V100-SXM2-32GB:
  second_hand: {memory_gib: 32, memory_gb_s: 900, fp64: 7.8, fp32: 15.7, fp16: 125, power_w: 300, least_lanes: 16,
    copy_floor_gb_s: 607.5, nvlinks: 6}
  recalled: {pcie_generation: 3, cube_mesh: 1}
Tesla T4:
  second_hand: {memory_gib: 16, memory_gb_s: 300, fp32: 8.1, fp16: 65, power_w: 70, pcie_generation: 3, least_lanes: 8,
    copy_floor_gb_s: 183, gemm_percent: 37}
  recalled: {fp64: 0.25, int8: 130}
NVIDIA A10:
  second_hand: {memory_gib: 24, memory_gb_s: 600, fp64: 1, fp32: 31.2, tf32: 62.5, bf16: 125, power_w: 150,
    pcie_generation: 4, least_lanes: 16, copy_floor_gb_s: 480.5}
  recalled: {fp16: 125, int8: 250}
NVIDIA A10G:
  second_hand: {memory_gib: 24, memory_gb_s: 600, power_w: 300, pcie_generation: 4, least_lanes: 8,
    copy_floor_gb_s: 362.7}
  recalled: {fp32: 35, tf32: 35, fp16: 70, bf16: 70, int8: 140}
NVIDIA A30:
  second_hand: {copy_floor_gb_s: 585}
  recalled: {memory_gib: 24, memory_gb_s: 933, fp64: 10.3, fp32: 10.3, tf32: 82, fp16: 165, bf16: 165, int8: 330,
    power_w: 165, pcie_generation: 4, least_lanes: 16}
NVIDIA A40:
  second_hand: {memory_gib: 48, memory_gb_s: 696, fp64: 0.59, fp32: 37.4, tf32: 74.8, fp16: 149.7, bf16: 149.7,
    int8: 299, power_w: 300, copy_floor_gb_s: 424}
  recalled: {pcie_generation: 4, least_lanes: 16}
NVIDIA L4:
  second_hand: {memory_gib: 24, memory_gb_s: 300, fp64: 0.5, fp32: 30.3, tf32: 60, fp16: 121, bf16: 121, fp8: 242,
    power_w: 72, pcie_generation: 4, copy_floor_gb_s: 198.5, gemm_percent: 37}
  recalled: {int8: 242, least_lanes: 8}
NVIDIA L40:
  second_hand: {memory_gib: 48, memory_gb_s: 864, fp64: 1.4, fp32: 90.5, tf32: 90.5, fp16: 181, bf16: 181, fp8: 362,
    int8: 362, power_w: 300, copy_floor_gb_s: 552, gemm_percent: 94}
  inferred: {gemm_warn_percent: 65, gemm_fail_percent: 40}
  recalled: {pcie_generation: 4, least_lanes: 16}
NVIDIA L40S:
  second_hand: {memory_gib: 48, memory_gb_s: 864, fp64: 1.4, fp32: 91.6, tf32: 183, fp16: 362, bf16: 362, fp8: 733,
    power_w: 350, pcie_generation: 4, least_lanes: 8, copy_floor_gb_s: 525, gemm_percent: 58}
  inferred: {gemm_warn_percent: 40, gemm_fail_percent: 25}
  recalled: {int8: 733}
NVIDIA RTX PRO 6000 Blackwell Workstation Edition:
  second_hand: {memory_gib: 96, memory_gb_s: 1792, fp32: 125, power_w: 600, gemm_percent: 58}
  inferred: {gemm_warn_percent: 40, gemm_fail_percent: 25}
  recalled: {fp64: 1.9, tf32: 250, fp16: 500, bf16: 500, fp8: 1000, int8: 1000, pcie_generation: 5, least_lanes: 16,
    ecc_by_default: 0}
NVIDIA RTX PRO 6000 Blackwell Server Edition:
  also: [nvidia-rtx-pro-6000]
  second_hand: {memory_gib: 96, power_w: 600, copy_floor_gb_s: 1110, gemm_percent: 58}
  inferred: {gemm_warn_percent: 40, gemm_fail_percent: 25}
  recalled: {memory_gb_s: 1597, fp64: 1.9, fp32: 120, tf32: 250, fp16: 500, bf16: 500, fp8: 1000, int8: 1000,
    pcie_generation: 5, least_lanes: 16}
NVIDIA A100-PCIE-40GB:
  second_hand: {memory_gib: 40, memory_gb_s: 1555, fp64: 19.5, fp32: 19.5, tf32: 156, fp16: 312, bf16: 312,
    power_w: 250, pcie_generation: 4, least_lanes: 16, copy_floor_gb_s: 969.75, gemm_percent: 51}
  inferred: {gemm_warn_percent: 35, gemm_fail_percent: 20}
  recalled: {int8: 624}
NVIDIA A100 80GB PCIe:
  second_hand: {memory_gib: 80, memory_gb_s: 1935, fp64: 19.5, fp32: 19.5, tf32: 156, fp16: 312, bf16: 312,
    power_w: 300, pcie_generation: 4, least_lanes: 16, copy_floor_gb_s: 1121, gemm_percent: 51}
  inferred: {gemm_warn_percent: 35, gemm_fail_percent: 20}
  recalled: {int8: 624}
NVIDIA A100-SXM4-40GB:
  also: [nvidia-tesla-a100]
  second_hand: {memory_gib: 40, memory_gb_s: 1555, fp64: 19.5, fp32: 19.5, tf32: 156, fp16: 312, bf16: 312,
    power_w: 400, least_lanes: 16, peer_floor_gb_s: 235, nvlinks: 12, gemm_percent: 77, all_reduce_gb_s: 228}
  inferred: {gemm_warn_percent: 55, gemm_fail_percent: 35}
  recalled: {int8: 624, pcie_generation: 4}
NVIDIA A100-SXM4-80GB:
  also: [nvidia-a100-80gb]
  second_hand: {memory_gib: 80, memory_gb_s: 2039, fp64: 19.5, fp32: 19.5, tf32: 156, fp16: 312, bf16: 312,
    power_w: 400, pcie_generation: 4, least_lanes: 16, copy_floor_gb_s: 1173, peer_floor_gb_s: 238, nvlinks: 12,
    gemm_percent: 77, all_reduce_gb_s: 228}
  inferred: {gemm_warn_percent: 55, gemm_fail_percent: 35}
  recalled: {int8: 624}
NVIDIA H20:
  second_hand: {memory_gib: 96, memory_gb_s: 4000, fp64: 1, fp32: 44, tf32: 74, fp16: 148, bf16: 148, fp8: 296,
    int8: 296, power_w: 400, copy_floor_gb_s: 1507, nvlinks: 18, gemm_percent: 94}
  inferred: {peer_floor_gb_s: 335, gemm_warn_percent: 65, gemm_fail_percent: 40}
  recalled: {pcie_generation: 5, least_lanes: 16}
NVIDIA H100 PCIe:
  second_hand: {memory_gib: 80, memory_gb_s: 2000, fp64: 51, fp32: 51, tf32: 378, fp16: 756, bf16: 756, fp8: 1513,
    power_w: 350, pcie_generation: 5, least_lanes: 16, copy_floor_gb_s: 1230, gemm_percent: 58}
  inferred: {gemm_warn_percent: 40, gemm_fail_percent: 25}
  recalled: {int8: 1513}
NVIDIA H100 80GB HBM3:
  also: [nvidia-h100-80gb, nvidia-h100-mega-80gb]
  second_hand: {memory_gib: 80, memory_gb_s: 3350, fp32: 67, tf32: 494.5, fp16: 989, bf16: 989, fp8: 1979, power_w: 700,
    pcie_generation: 5, least_lanes: 16, copy_floor_gb_s: 1905, peer_floor_gb_s: 335, nvlinks: 18, gemm_percent: 77,
    all_reduce_gb_s: 460}
  inferred: {gemm_warn_percent: 55, gemm_fail_percent: 35}
  recalled: {fp64: 67, int8: 1979}
NVIDIA H100 NVL:
  second_hand: {power_w: 400, least_lanes: 16, copy_floor_gb_s: 2043, gemm_percent: 58}
  inferred: {gemm_warn_percent: 40, gemm_fail_percent: 25}
  recalled: {memory_gib: 94, memory_gb_s: 3900, fp64: 60, fp32: 60, tf32: 418, fp16: 835, bf16: 835, fp8: 1671,
    int8: 1671, pcie_generation: 5}
NVIDIA H200:
  also: [nvidia-h200-141gb]
  second_hand: {memory_gib: 141, memory_gb_s: 4800, fp32: 67, tf32: 494.5, fp16: 989, bf16: 989, fp8: 1979,
    power_w: 700, least_lanes: 16, peer_floor_gb_s: 335, nvlinks: 18, gemm_percent: 77, all_reduce_gb_s: 431}
  inferred: {gemm_warn_percent: 55, gemm_fail_percent: 35}
  recalled: {fp64: 67, int8: 1979, pcie_generation: 5}
NVIDIA H200 NVL:
  second_hand: {power_w: 600, least_lanes: 16, copy_floor_gb_s: 2212.5}
  inferred: {gemm_percent: 58, gemm_warn_percent: 40, gemm_fail_percent: 25}
  recalled: {memory_gib: 141, memory_gb_s: 4800, fp64: 60, fp32: 60, tf32: 418, fp16: 835, bf16: 835, fp8: 1671,
    int8: 1671, pcie_generation: 5}
NVIDIA GH200 480GB:
  also: [NVIDIA GH200 120GB, NVIDIA GH200 96GB HBM3]
  second_hand: {memory_gib: 96, memory_gb_s: 4000, fp32: 67, tf32: 494, fp16: 989, bf16: 989, fp8: 1979, int8: 1979,
    power_w: 900, least_lanes: 1, copy_floor_gb_s: 2130, nvlinks: 18, gemm_percent: 77}
  inferred: {peer_floor_gb_s: 335, gemm_warn_percent: 55, gemm_fail_percent: 35}
  recalled: {fp64: 67, pcie_generation: 5}
NVIDIA GH200 144G HBM3e:
  second_hand: {memory_gib: 141, memory_gb_s: 4800, fp32: 67, tf32: 494, fp16: 989, bf16: 989, fp8: 1979, int8: 1979,
    power_w: 900, least_lanes: 1, copy_floor_gb_s: 2340, nvlinks: 18, gemm_percent: 77}
  inferred: {peer_floor_gb_s: 335, gemm_warn_percent: 55, gemm_fail_percent: 35}
  recalled: {fp64: 67, pcie_generation: 5}
NVIDIA B200:
  second_hand: {memory_gib: 180, memory_gb_s: 8000, fp32: 80, tf32: 1125, fp16: 2250, bf16: 2250, fp8: 4500,
    power_w: 1000, least_lanes: 16, copy_floor_gb_s: 4072.5, nvlinks: 18, gemm_percent: 72, all_reduce_gb_s: 682}
  inferred: {peer_floor_gb_s: 670, gemm_warn_percent: 50, gemm_fail_percent: 30}
  recalled: {fp64: 37, int8: 4500, pcie_generation: 5}
NVIDIA GB200:
  second_hand: {memory_gib: 186, memory_gb_s: 8000, fp32: 80, tf32: 1250, fp16: 2500, bf16: 2500, fp8: 5000, int8: 5000,
    power_w: 1200, least_lanes: 1, copy_floor_gb_s: 2602, nvlinks: 18, gemm_percent: 72}
  inferred: {peer_floor_gb_s: 670, gemm_warn_percent: 50, gemm_fail_percent: 30}
  recalled: {fp64: 40, pcie_generation: 5}
NVIDIA B300 SXM6 AC:
  also: [NVIDIA B300]
  second_hand: {memory_gib: 288, memory_gb_s: 8000, fp64: 1.25, fp32: 75, tf32: 1125, fp16: 2250, bf16: 2250, fp8: 4500,
    power_w: 1100, least_lanes: 1, copy_floor_gb_s: 4623, nvlinks: 18, gemm_percent: 72}
  inferred: {peer_floor_gb_s: 670, gemm_warn_percent: 50, gemm_fail_percent: 30}
  recalled: {pcie_generation: 5}
AMD Instinct MI210:
  second_hand: {memory_gib: 64, memory_gb_s: 1600, fp64: 45.3, fp32: 22.6, fp16: 181, int8: 181, power_w: 300,
    pcie_generation: 4}
  recalled: {least_lanes: 16, bf16: 181}
AMD Instinct MI250X/MI250:
  also: [AMD Instinct MI250, AMD Instinct MI250X]
  second_hand: {memory_gib: 64, memory_gb_s: 1640, fp64: 45.3, fp32: 22.6, fp16: 181, bf16: 181, int8: 181}
  recalled: {power_w: 500, pcie_generation: 4, least_lanes: 16}
AMD Instinct MI300X:
  also: [AMD Instinct MI300X OAM, AMD Instinct MI300X VF]
  second_hand: {memory_gib: 192, memory_gb_s: 5300, fp32: 163.4, fp16: 1307, power_w: 750, peer_floor_gb_s: 44,
    bf16: 1307, fp8: 2610, nvlinks: 7, gemm_percent: 38, all_reduce_gb_s: 314}
  recalled: {fp64: 163, pcie_generation: 5, least_lanes: 16, int8: 2610}
AMD Instinct MI325X:
  also: [AMD Instinct MI325X OAM, AMD Instinct MI325X VF]
  second_hand: {memory_gib: 256, memory_gb_s: 6000, fp64: 163, fp32: 163, fp16: 1307, bf16: 1307, fp8: 2615, int8: 2615,
    power_w: 1000, nvlinks: 7, gemm_percent: 38}
  inferred: {peer_floor_gb_s: 44}
  recalled: {pcie_generation: 5, least_lanes: 16}
AMD Instinct MI355X:
  also: [AMD Instinct MI355X OAM, AMD Instinct MI355X VF]
  second_hand: {memory_gib: 288, memory_gb_s: 8000, fp32: 157, fp16: 2500, bf16: 2500, fp8: 5000, int8: 5000,
    power_w: 1400, nvlinks: 7, gemm_percent: 38}
  inferred: {peer_floor_gb_s: 52}
  recalled: {fp64: 78.6, pcie_generation: 5, least_lanes: 16}
