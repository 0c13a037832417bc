#include "model/split.h"

#include "kernels/matrix.h"

Seat split_next_seat(Split *split, SplitKind kind)
{
    return (Seat){(split->rank + split->blocks[kind]++) % split->ranks, split->ranks};
}

/* `things` is a multiple of `unit`. */
static Extent deal_units(int things, int unit, Seat seat)
{
    return seat.number < seat.count
               ? extent_times(extent_deal(things / unit, seat.count, seat.number), unit)
               : (Extent){0};
}

Extent split_columns(int width, Seat seat)
{
    return deal_units(width, MATRIX_COLUMN_UNIT, seat);
}

Extent split_vocabulary(int vocabulary, int ranks, int rank)
{
    Extent tokens =
        deal_units(ROUND_UP(vocabulary, MATRIX_ROW_UNIT), MATRIX_ROW_UNIT, (Seat){rank, ranks});
    tokens.first = MIN(tokens.first, vocabulary);
    tokens.count = MIN(tokens.count, vocabulary - tokens.first);
    return tokens;
}

/* The fewest things of this width that fill whole units of a matrix's columns. */
static int fewest_for_columns(int width)
{
    int count = 1;
    while (count * width % MATRIX_COLUMN_UNIT != 0) {
        count++;
    }
    return count;
}

HeadShare split_heads(HeadCounts counts, Seat seat)
{
    int group = counts.heads / counts.shared_heads;
    int bundle = fewest_for_columns(group * counts.output_width); /* of groups that stay together */
    int bundles = counts.shared_heads / bundle;
    if (seat.count == 1 || bundles == 0) { /* the second is a config that has been refused */
        return (HeadShare){{0, counts.heads}, {0, counts.shared_heads}};
    }
    if (bundles >= seat.count) {
        Extent shared = deal_units(counts.shared_heads, bundle, seat);
        return (HeadShare){extent_times(shared, group), shared};
    }
    int own = 0;
    while (!extent_holds(extent_deal(seat.count, bundles, own), seat.number)) {
        own++;
    }
    Extent seats = extent_deal(seat.count, bundles, own);
    int unit = bundle == 1 ? fewest_for_columns(counts.output_width) : bundle * group;
    Extent heads = deal_units(bundle * group, unit, (Seat){seat.number - seats.first, seats.count});
    heads.first += own * bundle * group;
    return (HeadShare){heads, {own * bundle, heads.count > 0 ? bundle : 0}};
}

AttentionShare split_attention(Split *split, SplitKind kind, HeadCounts counts)
{
    int turn = split->blocks[kind]++;
    int members = kind == SPLIT_WINDOW ? 1 : MAX(split->team, 1);
    int teams = split->ranks / members;
    AttentionShare share = {
        .of_team = split_heads(counts, (Seat){(split->rank / members + turn) % teams, teams}),
    };
    share.own_heads = share.of_team.heads;
    if (members == 1) {
        return share;
    }
    int own = split->rank % members;
    share.spread.team = (Extent){split->rank - own, members};
    share.spread.groups = extent_deal(GROUPS_IN_PAGE, members, (own + turn) % members);
    for (int member = 0; member < members; member++) {
        share.spread.heads[member] =
            deal_units(share.of_team.heads.count, fewest_for_columns(counts.output_width),
                       (Seat){(member + turn) % members, members});
    }
    share.own_heads.first += share.spread.heads[own].first;
    share.own_heads.count = share.spread.heads[own].count;
    return share;
}

Cut cut_resolve(Cut cut, int whole)
{
    if (cut.count == 0) {
        return cut_of((Extent){0, whole});
    }
    Cut joined = {0};
    for (int i = 0; i < cut.count; i++) {
        Extent run = cut.runs[i];
        if (joined.count > 0 && extent_end(joined.runs[joined.count - 1]) == run.first) {
            joined.runs[joined.count - 1].count += run.count;
        } else if (run.count > 0) {
            joined.runs[joined.count++] = run;
        }
    }
    return joined;
}

int cut_size(Cut cut, int whole)
{
    cut = cut_resolve(cut, whole);
    int size = 0;
    for (int i = 0; i < cut.count; i++) {
        size += cut.runs[i].count;
    }
    return size;
}

void cut_values(Cut cut, float *values, int lines, int whole)
{
    cut = cut_resolve(cut, whole);
    float *to = values;
    for (int line = 0; line < lines; line++) {
        for (int i = 0; i < cut.count; i++) {
            memmove(to, values + (size_t)line * whole + cut.runs[i].first,
                    cut.runs[i].count * sizeof *to);
            to += cut.runs[i].count;
        }
    }
}
