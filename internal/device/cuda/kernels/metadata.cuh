// The part of the deliver step that moves no rows: it notes each arrival in the
// plan, and writes the ids, weights and padding of the output.
#pragma once

#include "arriving.cuh"
#include "maps.cuh"

namespace shunter {

// local_expert returns the index of an id among this rank's experts, or -1.
// Under a routing map the id is a rank, which counts as its one expert.
SHUNTER_INLINE int local_expert(const Params& p, int source, uint32_t id) {
  const uint32_t first = has(p, kByRoutingMap) ? p.group.rank : p.call.plan.first_expert + role_shift(p, source) * p.call.plan.local_experts;
  return id - first < (has(p, kByRoutingMap) ? 1u : p.call.plan.local_experts) ? int(id - first) : -1;
}

// expert_row returns the row by expert of a source's choice, or -1 if the call drops it.
SHUNTER_INLINE int expert_row(const Params& p, int source, int expert, char* entry, const Entry& parts, int choice) {
  const Plan& plan = p.call.plan;
  const int row = plan.starts[expert] + plan.expert_bases[source * plan.local_experts + expert] + at<int32_t>(entry, parts.rows_at + 4 * choice);
  return row < int(plan.max_rows) ? row : -1;
}

SHUNTER_INLINE void file_choice(const Params& p, int source, int index, int token, char* entry, const Entry& parts, int choice) {
  const Call& c = p.call;
  const int expert = local_expert(p, source, at<uint16_t>(entry, parts.ids_at + 2 * choice));
  const float weight = c.row_weights ? at<float>(entry, parts.weights_at + 4 * choice) : 0;
  int row = expert < 0 ? -1 : index;
  if (!has(p, kByExpert)) {
    const int64_t cell = int64_t(index) * signature_of(p).top_k + choice;
    if (c.out_ids) c.out_ids[cell] = expert;
    if (c.row_weights) c.row_weights[cell] = expert >= 0 || opts(p, kKeepWeights) ? weight : 0;
  } else if (expert >= 0) {
    row = expert_row(p, source, expert, entry, parts, choice);
    if (c.row_weights && row >= 0) c.row_weights[row] = weight;
    if (c.origins && row >= 0) c.origins[row] = token;
  }
  arrival_at(p, index)[kArrivalRows + choice] = row;
}

// file_entry is called by a team of lanes, which have the bits of team in a
// ballot. A null source makes it only keep step with the warp's other teams. It
// returns the bytes of another rank's memory that it read.
SHUNTER_INLINE int file_entry(const Params& p, const Source* from, int source, int number, uint32_t team) {
  const int top_k = signature_of(p).top_k, mate = lane_id() - first_lane(team), mates = __popc(team);
  const Entry& parts = entry_parts(p, !from || from->channel < 0);
  char* entry = from ? entry_at(p, from->base, parts, number) : nullptr;
  int first = -1;
  for (int base = 0; base < top_k; base += mates) {
    const bool mine = from && base + mate < top_k && local_expert(p, source, at<uint16_t>(entry, parts.ids_at + 2 * (base + mate))) >= 0;
    if (const uint32_t found = lanes_where(mine) & team; found && first < 0) first = base + first_lane(found) - first_lane(team);
  }
  if (!from) return 0;
  const Plan& plan = p.call.plan;
  if (mate == 0 && from->channel >= 0 && !from->remote) {
    plan.relayed[plan.channel_bases[from->channel] + from->first + number] = at<Relayed>(entry, parts.record_at);
  }
  if (first >= 0) {
    const Relayed record = at<Relayed>(entry, parts.record_at);
    const uint32_t place = at<uint32_t>(entry, parts.places_at + 4 * first);
    const int index = plan.bases[source] + (place & kPlaceOrdinal);
    for (int choice = mate; choice < top_k && !has(p, kByRoutingMap); choice += mates) file_choice(p, source, index, record.token, entry, parts, choice);
    if (mate == 0) {
      arrival_at(p, index)[kArrivalToken] = source * plan.pitch + record.token;
      arrival_at(p, index)[kArrivalReturn] = record.return_at + return_index(place);
      if (p.call.origins && !has(p, kByExpert)) p.call.origins[index] = record.token;
    }
  }
  return mate == 0 && from->remote ? parts.bytes - (first >= 0 ? parts.record_at : parts.ids_at) : 0;
}

// file_entries is called by warp number warp of that many, over all blocks.
SHUNTER_INLINE uint32_t file_entries(const Params& p, const Work& work, int warp, int warps) {
  const int bits = bits_for(min(signature_of(p).top_k, kLanes)), mates = 1 << bits, teams = kLanes >> bits;
  const uint32_t team = (kAllLanes >> (kLanes - mates)) << (lane_id() & -mates);
  // A warp takes an entry for each team, or those of one word of an entry map.
  const int size = p.call.geometry.map_words ? kLanes : teams, turns = (work.most + size - 1) / size;
  uint32_t moved = 0;
  for (int i = warp; i < turns * p.group.ranks; i += warps) {
    const int source = i % p.group.ranks, first = i / p.group.ranks * size;
    const Source& from = work.sources[source];
    if (first < from.count && !await_entry(p, source, from.channel, min(first + size, from.count) - 1)) break;
    for (uint32_t left = entries_for(p, from, first, size, moved); left;) {
      // The teams take the lowest bits, one each.
      const uint32_t taken = lanes_where(left >> lane_id() & 1 && __popc(left & lanes_below(lane_id())) < teams);
      uint32_t mine = taken;
      for (int before = lane_id() >> bits; before > 0; before--) mine &= mine - 1;
      moved += file_entry(p, mine ? &from : nullptr, source, from.skipped + first + first_lane(mine), team);
      left &= ~taken;
    }
  }
  return moved;
}

// blank_ids sets the ids of the output's rows from first on to -1.
SHUNTER_INLINE void blank_ids(const Params& p, int first, int thread, int threads) {
  if (!p.call.out_ids) return;
  const int64_t top_k = signature_of(p).top_k;
  for (int64_t i = first * top_k + thread; i < p.call.plan.max_rows * top_k; i += threads) p.call.out_ids[i] = -1;
}

// zero_padding clears the rows between each expert's last and the next aligned one.
SHUNTER_INLINE void zero_padding(const Params& p, int warp, int warps) {
  const Call& c = p.call;
  const int align = signature_of(p).align, bytes = signature_of(p).row_bytes;
  for (int64_t i = warp; i < int64_t(c.plan.local_experts) * align; i += warps) {
    const int expert = i / align, total = c.plan.totals[c.plan.first_expert + expert], number = total + i % align;
    if (number >= (total + align - 1) / align * align) continue;
    const int row = c.plan.starts[expert] + number;
    if (row >= c.plan.max_rows) continue;
    if (p.tiling.width == 16) {
      for (int k = lane_id() * 16; k < bytes; k += kLanes * 16) at<uint4>(row_at(p, c.out, row), k) = make_uint4(0, 0, 0, 0);
    } else {
      for (int k = lane_id(); k < bytes; k += kLanes) row_at(p, c.out, row)[k] = 0;
    }
    for (int k = lane_id(); k < signature_of(p).scale_words; k += kLanes) scales_at(c.out_scales, row, expert)[k * c.out_scales.column_stride] = 0;
    if (c.row_weights && lane_id() == 0) c.row_weights[row] = 0;
  }
}

}  // namespace shunter
