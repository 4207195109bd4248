// Moves one request from a TP4 prefill to a TP2 decode with another axis order and block size, and checks every
// element. All six ranks share this process; in an engine each has its own. ffi/c/check.sh builds and runs it.

#include <kvferry.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LAYERS = 2, HEADS = 8, DIM = 64, BLOCKS = 16, TOKENS = 100, MAX_RANKS = 4, TIMEOUT = 30 };
enum { BLOCK, TOKEN, KV, HEAD, ELEMENT, ROLES };

static const char *const ROLE_NAMES[ROLES] = {"block", "token", "kv", "head", "dim"};

typedef struct {
    int ranks;
    int block_tokens;
    int axis_order[ROLES];
    int64_t table[BLOCKS];
    size_t sizes[ROLES], strides[ROLES]; // by role, in elements
    size_t layer_elements;
    kvferry_memory *memory[MAX_RANKS];
    uint32_t *pools[MAX_RANKS];
    kvferry_agent *agents[MAX_RANKS];
} Deployment;

static void fail(const char *what, const char *why) {
    fprintf(stderr, "%s: %s\n", what, why);
    exit(1);
}

static void check(kvferry_status status) {
    if (status) fail(kvferry_error_code(), kvferry_error_message());
}

static size_t pool_bytes(const Deployment *side) { return LAYERS * side->layer_elements * sizeof(uint32_t); }

static kvferry_layout *describe(const Deployment *side, int rank) {
    char json[1024];
    kvferry_layout *layout;
    check(kvferry_layout_new("example", &layout));
    sprintf(json, "{\"name\": \"attn\", \"kind\": \"paged\", \"block_tokens\": %d}", side->block_tokens);
    check(kvferry_layout_group(layout, json));
    for (int layer = 0; layer < LAYERS; layer++) {
        int heads = HEADS / side->ranks;
        char *end = json + sprintf(json,
                                   "{\"name\": \"layers.%d\", \"group\": \"attn\", \"dtype\": \"uint32\", "
                                   "\"heads\": {\"start\": %d, \"end\": %d}, \"total_heads\": %d, \"axes\": [",
                                   layer, rank * heads, (rank + 1) * heads, HEADS);
        for (int axis = 0; axis < ROLES; axis++) {
            int role = side->axis_order[axis];
            end += sprintf(end, "{\"role\": \"%s\", \"size\": %zu, \"stride\": %zu}%s", ROLE_NAMES[role],
                           side->sizes[role], side->strides[role] * sizeof(uint32_t), axis + 1 < ROLES ? ", " : "]}");
        }
        check(kvferry_layout_tensor(layout, json));
    }
    return layout;
}

static void start(Deployment *side) {
    size_t sizes[ROLES] = {BLOCKS, side->block_tokens, 2, HEADS / side->ranks, DIM};
    side->layer_elements = 1;
    for (int axis = ROLES - 1; axis >= 0; axis--) {
        int role = side->axis_order[axis];
        side->sizes[role] = sizes[role];
        side->strides[role] = side->layer_elements;
        side->layer_elements *= sizes[role];
    }

    kvferry_bytes cards[MAX_RANKS];
    for (int rank = 0; rank < side->ranks; rank++) {
        void *pool;
        check(kvferry_alloc(pool_bytes(side), &side->memory[rank], &pool));
        side->pools[rank] = pool;
        kvferry_buffer buffers[LAYERS];
        for (int layer = 0; layer < LAYERS; layer++) {
            buffers[layer] = (kvferry_buffer){.address = side->pools[rank] + layer * side->layer_elements,
                                              .len = pool_bytes(side) / LAYERS};
        }
        kvferry_layout *layout = describe(side, rank);
        check(kvferry_agent_new(layout, buffers, LAYERS, "{\"transport\": \"loopback\"}", &side->agents[rank]));
        kvferry_layout_free(layout);
        check(kvferry_agent_card(side->agents[rank], &cards[rank]));
    }
    for (int rank = 0; rank < side->ranks; rank++) check(kvferry_agent_join(side->agents[rank], cards, side->ranks));
}

// Writes a rank's share of the request. Each element gets a value of its own, and none gets 0.
static void fill(const Deployment *side, int rank, uint32_t *pool) {
    const size_t *stride = side->strides;
    uint32_t value = 0;
    for (int layer = 0; layer < LAYERS; layer++)
        for (int token = 0; token < TOKENS; token++)
            for (int kv = 0; kv < 2; kv++)
                for (size_t head = 0; head < HEADS; head++)
                    for (int element = 0; element < DIM; element++) {
                        value++;
                        if (head / side->sizes[HEAD] != (size_t)rank) continue;
                        pool[layer * side->layer_elements + side->table[token / side->block_tokens] * stride[BLOCK] +
                             token % side->block_tokens * stride[TOKEN] + kv * stride[KV] +
                             head % side->sizes[HEAD] * stride[HEAD] + element * stride[ELEMENT]] = value;
                    }
}

// Waits for each rank's ending, and compares its whole pool.
static void finish(Deployment *side, const char *ending) {
    for (int rank = 0; rank < side->ranks; rank++) {
        kvferry_event *event;
        check(kvferry_agent_poll(side->agents[rank], 2 * TIMEOUT, &event));
        if (!event) fail(ending, "no event came");
        if (strcmp(event->kind, ending)) fail(event->kind, event->error ? event->error : event->request);
        printf("rank %d %s %s\n", rank, event->kind, event->report);
        kvferry_event_free(event);

        uint32_t *expected = calloc(1, pool_bytes(side));
        if (!expected) fail("calloc", "out of memory");
        fill(side, rank, expected);
        if (memcmp(expected, side->pools[rank], pool_bytes(side))) fail(ending, "the pool holds wrong bytes");
        free(expected);
    }
}

static void stop(Deployment *side) {
    for (int rank = 0; rank < side->ranks; rank++) {
        kvferry_agent_free(side->agents[rank]);
        kvferry_memory_free(side->memory[rank]);
    }
}

int main(void) {
    if (kvferry_abi_version() < KVFERRY_ABI_VERSION) fail(kvferry_version(), "the library is older than its header");
    Deployment prefill = {.ranks = 4,
                          .block_tokens = 16,
                          .axis_order = {KV, BLOCK, TOKEN, HEAD, ELEMENT},
                          .table = {9, 4, 15, 0, 7, 2, 11}};
    Deployment decode = {.ranks = 2,
                         .block_tokens = 32,
                         .axis_order = {BLOCK, KV, HEAD, TOKEN, ELEMENT},
                         .table = {5, 13, 1, 8}};
    start(&prefill);
    start(&decode);
    kvferry_range tokens = {.end = TOKENS};

    kvferry_table from = {.group = "attn", .blocks = prefill.table, .block_count = 7};
    kvferry_offer offer = {
        .size = sizeof offer, .tables = &from, .table_count = 1, .ranges = &tokens, .range_count = 1};
    for (int rank = 0; rank < prefill.ranks; rank++) {
        fill(&prefill, rank, prefill.pools[rank]);
        check(kvferry_agent_offer(prefill.agents[rank], "req-7", &offer, TIMEOUT));
    }

    const char *source;
    check(kvferry_agent_address(prefill.agents[0], &source));
    kvferry_table to = {.group = "attn", .blocks = decode.table, .block_count = 4};
    kvferry_receive receive = {
        .size = sizeof receive, .tables = &to, .table_count = 1, .ranges = &tokens, .range_count = 1};
    for (int rank = 0; rank < decode.ranks; rank++) {
        check(kvferry_agent_receive(decode.agents[rank], "req-7", source, &receive, TIMEOUT));
    }

    finish(&decode, "received");
    finish(&prefill, "released");
    stop(&decode);
    stop(&prefill);
    puts("verified");
    return 0;
}
