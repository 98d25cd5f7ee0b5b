// What a step tells the proxy: the twin of Ring in package round.
#pragma once

#include "progress.cuh"

namespace shunter {

SHUNTER_INLINE Run packet_run(const Params& p, const Link& link) {
  const Geometry& geometry = p.call.geometry;
  const Range packed = packed_window(p, link.node);
  const int64_t skip = p.step.wave > 0 ? geometry.packet_at : 0;
  return {geometry.out_at + other(link.node, p.group.node) * geometry.staging_bytes + skip, link.my_channel * geometry.staging_bytes + skip,
          geometry.entries_at + int64_t(packed.end - packed.first) * geometry.far.stride - skip};
}

SHUNTER_INLINE void return_runs(const Params& p, const Link& link, Run (&runs)[2]) {
  const Geometry& geometry = p.call.geometry;
  const Range range = relayed_window(p, link.channel);
  if (range.first == range.end) return;
  int start = range.first, rows = range.end - range.first, ring = signature_of(p).wave_tokens;
  if (has(p, kForward)) {
    const Relayed* tokens = channel_tokens(p, link.channel);
    start = tokens[range.first].return_at;
    rows = tokens[range.end - 1].return_at + tokens[range.end - 1].returns - start;
    ring = geometry.block_rows;
  }
  start %= ring;
  const int64_t from = geometry.out_at + link.channel * geometry.staging_bytes, to = link.my_staging * geometry.staging_bytes;
  const int64_t stride = geometry.return_stride, before = min(rows, ring - start);
  runs[0] = {from + start * stride, to + start * stride, before * stride};
  runs[1] = {from, to, (rows - before) * stride};
}

// take_routes is for one warp. It fixes the routes of a plan that is sent for the first time.
SHUNTER_INLINE void take_routes(const Params& p) {
#pragma unroll 1
  for (int node = lane_id(); node < p.group.nodes; node += kLanes) {
    const uint32_t route = ptx::load_relaxed(&p.group.control_block->routes[node]);
    own_route(p, node) = channel_of(route) < p.call.geometry.channels ? route : 0;
  }
  __syncwarp();
}

SHUNTER_INLINE Run weights_run(const Params& p, const Link& link) {
  const Geometry& geometry = p.call.geometry;
  return {other(link.node, p.group.node) * geometry.staging_bytes + geometry.lead_at, geometry.out_at + link.my_channel * geometry.staging_bytes + geometry.lead_at,
          4 * int64_t(min(p.call.plan.counts[return_bucket(p, link.node)], geometry.block_rows))};
}

// message_chunks returns the number of chunks in which a relay releases each message, and
// chunk_rows the size of each.
SHUNTER_INLINE int message_chunks(const Params& p) { return min(max(2 * kMessageChunks / max(link_count(p), 1), 1), kMessageChunks); }
SHUNTER_INLINE int chunk_rows(const Params& p, int rows) { return (rows + message_chunks(p) - 1) / message_chunks(p); }

SHUNTER_INLINE SendDescriptor& descriptor_of(const Params& p, int link, uint32_t round) { return p.group.send_descriptors[link * kSlots + slot_of(round)]; }

// describe is for one warp, and writes a send descriptor for every link.
SHUNTER_INLINE void describe(const Params& p, const Progress& progress) {
  FixedHeader fixed = header_of(p, progress);
  const bool sends = p.step.wave > 0 || fixed.fault.code == kFaultNone, combine = p.step.op == kOpReturn;
  const int64_t slot = slot_of(progress.round) * p.group.wire_bytes;
  const bool routed = sends && !combine && p.call.plan.routes;
  if (routed && !progress.head.name) take_routes(p);
#pragma unroll 1
  for (int i = lane_id(), links = link_count(p); i < links; i += kLanes) {
    const Link link = p.group.links[i];
    Run lead = {}, runs[2] = {};
    if (routed) fixed.route = own_route(p, link.node);
    if (sends && !combine && link.my_channel >= 0 && (!routed || relay_of(fixed.route) == link.rank)) runs[0] = packet_run(p, link);
    if (sends && combine && link.channel >= 0 && link.channel < p.call.geometry.channels) return_runs(p, link, runs);
    if (sends && relays_weigh(p) && link.my_channel >= 0) lead = weights_run(p, link);
    SendDescriptor& descriptor = descriptor_of(p, i, progress.round);
    write_header(p, descriptor.header, fixed);
    descriptor.lead = {lead.from + slot, lead.to + slot, lead.bytes};
    for (int j = 0; j < 2; j++) descriptor.runs[j] = {runs[j].from + slot, runs[j].to + slot, runs[j].bytes};
    const int64_t stride = p.call.geometry.return_stride;
    descriptor.chunk_bytes = p.step.signals & kSignalOpened && sends ? chunk_rows(p, (runs[0].bytes + runs[1].bytes) / stride) * stride : 0;
  }
}

// refuse_on_links is for one warp. It adds a fault to the descriptors, and takes their rows out.
SHUNTER_INLINE void refuse_on_links(const Params& p, uint32_t round, const Fault& fault) {
#pragma unroll 1
  for (int i = lane_id(); i < link_count(p); i += kLanes) {
    SendDescriptor& descriptor = descriptor_of(p, i, round);
    descriptor.header.fixed.fault = fault;
    descriptor.lead.bytes = descriptor.runs[0].bytes = descriptor.runs[1].bytes = 0;
  }
  __syncwarp();
}

// set_hold comes before the doorbell.
SHUNTER_INLINE void set_hold(const Params& p, uint32_t round) {
  const uint32_t signals = p.step.signals;
  p.group.control_block->holds[slot_of(round)] = signals & kSignalDeferred ? kHoldDeferred : signals & kSignalOpened ? kHoldRelay : has(p, kForward) ? kHoldNode : kHoldNone;
}

}  // namespace shunter
