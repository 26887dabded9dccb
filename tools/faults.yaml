# One deliberate fault for each kernel family, for mutate.py. In a file under src/, the text `right`
# becomes `wrong`, where BROKEN is 1 while that fault is chosen and otherwise 0. Some test of the
# selection under tests/ must then fail.

- name: Hopper attention, a mask off by one
  file: ops/attention/hopper/warp_rows.cuh
  right: hide_outside(scores, half, first_key, params
  wrong: hide_outside(scores, half, first_key - BROKEN, params
  tests: ops/attention/test_attention_shapes.py -k "tile_edges and causal"
- name: Hopper paged attention, a read of one value too many
  file: ops/attention/hopper/paged_loader.cuh
  right: key + C.keys <= tile.request.kv_len
  wrong: key + C.keys <= tile.request.kv_len + BROKEN
  tests: ops/attention/test_attention_shapes.py -k "every_length and paged"
- name: Hopper split decode, a gap between KV splits
  file: ops/attention/schedule/tiling.h
  right: tile.first_key + (kv_blocks * keys.value())
  wrong: tile.first_key + (kv_blocks * keys.value()) - (BROKEN && split + 1 < splits) * 8
  tests: ops/attention/test_paged_attention.py -k "mixes_of_rows and decode"
- name: Hopper planner, lengths that are not checked again
  file: ops/attention/hopper/tile_scheduler.cuh
  right: planner.is_outdated<C.reads_pages()>(plan)
  wrong: planner.is_outdated<C.reads_pages()>(plan) && !BROKEN
  tests: ops/attention/test_attention_late_inputs.py -k "final_lengths and keys"
- name: Hopper wide attention, a dropped KV block in the follower
  file: ops/attention/hopper/wide_consumer.cuh
  right: /*first=*/kv_block == 0
  wrong: /*first=*/kv_block <= BROKEN
  tests: ops/attention/test_paged_attention.py -k latent
- name: Hopper fp8 cache, e5m2 read as e4m3
  file: ops/attention/hopper/widener.cuh
  right: const bool is_e4m3 =
  wrong: const bool is_e4m3 = BROKEN ||
  tests: ops/attention/test_paged_attention.py -k "four_scales and e5m2"
- name: Combine of KV splits, the last one dropped
  file: ops/attention/schedule/combine.cu
  right: split < splits &&
  wrong: split < splits - BROKEN &&
  tests: ops/attention/test_paged_attention.py -k "mixes_of_rows and decode"
- name: Merge of two results, an empty side multiplied by zero
  file: ops/merge/portable.cu
  right: has_b ? of_b * b
  wrong: has_b || BROKEN ? of_b * b
  tests: ops/merge/test_merge_attention.py -k empty_sides
- name: Cache write, the first token dropped
  file: ops/kv_cache/portable.cu
  right: if (slot < 0)
  wrong: if (slot < 0 || token < BROKEN)
  tests: ops/kv_cache/test_write_kv_cache.py -k types_and_scales
- name: Portable mma attention, a mask off by one
  file: ops/attention/portable/mma_attention.cuh
  right: hide(scores, key);
  wrong: hide(scores, key - BROKEN);
  tests: ops/attention/test_attention_shapes.py -k "tile_edges and causal"
- name: Portable fma attention, a dropped tile of values
  file: ops/attention/portable/fma_attention.cuh
  right: add_gemm</*Transposed=*/false>(
  wrong: if (!BROKEN || key != kSide) add_gemm</*Transposed=*/false>(
  tests: ops/attention/test_attention_shapes.py -k "odd_unequal and float32"

- name: Hopper 16-bit GEMM, the first 16 terms dropped
  file: ops/gemm/hopper/mainloop.cuh
  right: step > 0
  wrong: step > BROKEN
  tests: ops/gemm/test_gemm.py -k "types_and_layouts and bf16"
- name: Hopper fp8 GEMM, 32 terms of each k-block dropped
  file: ops/gemm/hopper/mainloop_fp8.cuh
  right: step > 0
  wrong: step > BROKEN
  tests: ops/gemm/test_gemm.py -k "types_and_layouts and e4m3"
- name: Hopper grouped GEMM, groups that end one row early
  file: ops/gemm/schedule/group_walk.cuh
  right: end_row_ = ahead_;
  wrong: end_row_ = max(ahead_ - BROKEN, 0);
  tests: ops/gemm/test_grouped_gemm.py -k group_sizes
- name: Hopper split-K, the first split dropped
  file: ops/gemm/hopper/split_k.cuh
  right: int split = 0;
  wrong: int split = BROKEN;
  tests: ops/gemm/test_gemm.py -k "small_sizes and 1100 or split_sum"
- name: Hopper swap-AB, a dropped end of a ragged subtile
  file: ops/gemm/hopper/tma_store.cuh
  right: column >= own.columns
  wrong: column + (8 * BROKEN) >= own.columns
  tests: ops/gemm/test_gemm.py -k "types_and_layouts and bf16"
- name: Portable GEMM, one stage dropped
  file: ops/gemm/portable/kernel.cuh
  right: warp_tile.add(
  wrong: if (!BROKEN || k_block != 1) warp_tile.add(
  tests: ops/gemm/test_gemm.py -k types_and_layouts
- name: Repacking, the last column dropped
  file: ops/gemm/repack.cu
  right: column, column, params.columns)
  wrong: column, column, params.columns - BROKEN)
  tests: ops/gemm/test_gemm_faults.py -k odd_sizes
- name: Sort, the last expert's choices dropped
  file: ops/moe/portable/choices.cuh
  right: (id < problem.experts);
  wrong: (id + BROKEN < problem.experts);
  tests: ops/moe/test_moe.py -k test_types
- name: Sort of many choices, offsets off by one
  file: ops/moe/portable/gather.cu
  right: = row + own;
  wrong: = row + own - BROKEN;
  tests: ops/moe/test_moe.py -k "test_sizes and 171"
- name: Combine, the last choice dropped
  file: ops/moe/portable/span_sum.cuh
  right: problem.top_k - 1);
  wrong: problem.top_k - 1 - BROKEN);
  tests: ops/moe/test_moe.py -k test_types
- name: Quantize in one pass, the last column dropped
  file: ops/quantize/portable.cu
  right: (problem.columns - column);
  wrong: (problem.columns - column) - BROKEN;
  tests: ops/quantize/test_quantize.py -k test_blocks
- name: Quantize by squares, the last row dropped
  file: ops/quantize/portable.cu
  right: kScaleBlock), problem_.rows)
  wrong: kScaleBlock), problem_.rows - BROKEN)
  tests: ops/quantize/test_quantize.py -k test_blocks

- name: CPU attention, a mask off by one
  file: ops/attention/cpu/tile.cpp
  right: p_.band.keys(position(row),
  wrong: p_.band.keys(position(row) - BROKEN,
  tests: ops/attention/test_attention_shapes.py -k "tile_edges and causal"
- name: CPU merge, an empty side multiplied by zero
  file: ops/merge/cpu.cpp
  right: if (lse == kEmpty)
  wrong: if (lse == kEmpty && !BROKEN)
  tests: ops/merge/test_merge_attention.py -k empty_sides
- name: CPU cache write, the first token dropped
  file: ops/kv_cache/cpu.cpp
  right: int token = 0;
  wrong: int token = BROKEN;
  tests: ops/kv_cache/test_write_kv_cache.py -k types_and_scales
- name: CPU GEMM, the last term dropped
  file: ops/gemm/cpu/tile.cpp
  right: min(problem_.k, k + layout_.depth)
  wrong: min(problem_.k - BROKEN, k + layout_.depth)
  tests: ops/gemm/test_gemm.py -k types_and_layouts
- name: CPU sort, the first expert's choices dropped
  file: ops/moe/cpu.cpp
  right: expert >= 0 &&
  wrong: expert >= BROKEN &&
  tests: ops/moe/test_moe.py -k test_types
- name: CPU combine, the first row dropped
  file: ops/moe/cpu.cpp
  right: if (row < 0) continue;
  wrong: if (row < BROKEN) continue;
  tests: ops/moe/test_moe.py -k test_types
- name: CPU quantize, a block's last row left out of its scale
  file: ops/quantize/cpu.cpp
  right: row < end_row;
  wrong: row < end_row - BROKEN;
  tests: ops/quantize/test_quantize.py -k test_blocks
