// Wrong calls get a status and a message, and write no output.

#undef NDEBUG
#include <assert.h>
#include <kvferry.h>
#include <math.h>
#include <string.h>

#define REFUSED(call, words) assert((call) == KVFERRY_ERROR_ARGUMENT && strstr(kvferry_error_message(), words))

int main(void) {
    kvferry_layout *layout = NULL;
    assert(kvferry_layout_from_json("{", &layout) == KVFERRY_ERROR_LAYOUT && !layout);
    assert(!strcmp(kvferry_error_code(), "layout"));
    REFUSED(kvferry_layout_from_json(NULL, &layout), "json is NULL");
    REFUSED(kvferry_layout_new(NULL, NULL), "layout is NULL");
    assert(!kvferry_layout_new(NULL, &layout));
    assert(!kvferry_layout_group(layout, "{\"name\": \"state\", \"kind\": \"state\"}"));
    assert(!kvferry_layout_tensor(layout, "{\"name\": \"s\", \"group\": \"state\", \"dtype\": \"uint8\", "
                                          "\"axes\": [{\"role\": \"block\", \"size\": 8, \"stride\": 1}]}"));
    const kvferry_layout *ranks[] = {layout, NULL};
    char *text = NULL;
    REFUSED(kvferry_plan(ranks, 1, ranks, 2, &text), "decode[1] is NULL");

    uint8_t pool[8] = {0};
    kvferry_agent *agent = NULL;
    REFUSED(kvferry_agent_new(layout, NULL, 1, NULL, &agent), "buffers");
    REFUSED(kvferry_agent_new(layout, &(kvferry_buffer){.len = 8}, 1, NULL, &agent), "buffers[0]");
    REFUSED(kvferry_agent_new(layout, &(kvferry_buffer){pool, 8, 9, 0}, 1, NULL, &agent), "space 9");
    assert(kvferry_agent_new(layout, &(kvferry_buffer){pool, 7, 0, 0}, 1, NULL, &agent) && !agent);
    assert(!kvferry_agent_new(layout, &(kvferry_buffer){pool, 8, 0, 0}, 1, NULL, &agent));
    kvferry_layout_free(layout);

    REFUSED(kvferry_agent_stats(NULL, &text), "agent is NULL");
    REFUSED(kvferry_agent_poll(agent, 0, NULL), "event is NULL");
    REFUSED(kvferry_agent_offer(agent, "r", NULL, 1), "offer");
    REFUSED(kvferry_agent_offer(agent, "r", &(kvferry_offer){0}, 1), "sizeof");
    kvferry_offer offer = {.size = sizeof offer};
    REFUSED(kvferry_agent_offer(agent, NULL, &offer, 1), "request is NULL");
    REFUSED(kvferry_agent_offer(agent, "r", &offer, NAN), "timeout");
    offer.after.handle = pool;
    REFUSED(kvferry_agent_offer(agent, "r", &offer, 1), "after");
    offer.ready = 5;
    REFUSED(kvferry_agent_offer(agent, "r", &offer, 1), "KVFERRY_OFFER_STREAM");
    assert(!text);

    // Sizes past a limit are refused before a byte is read.
    kvferry_bytes card;
    assert(!kvferry_agent_card(agent, &card) && !kvferry_agent_join(agent, &card, 1));
    REFUSED(kvferry_agent_offer(agent, "r", &(kvferry_offer){.size = sizeof offer, .tag = {pool, 1ull << 32}}, 1), "tag");
    kvferry_table huge = {.group = "state", .blocks = &(int64_t){0}, .block_count = 1ull << 32};
    offer = (kvferry_offer){.size = sizeof offer, .tables = &huge, .table_count = 1};
    assert(kvferry_agent_offer(agent, "r", &offer, 1) == KVFERRY_ERROR_LIMIT);

    kvferry_event *event;
    assert(!kvferry_agent_close(agent) && !kvferry_agent_close(agent));
    assert(!kvferry_agent_poll(agent, INFINITY, &event) && !event);
    assert(kvferry_agent_release(agent, "r", "127.0.0.1:1") == KVFERRY_ERROR_CLOSED);
    kvferry_agent_free(agent);

    kvferry_agent_free(NULL);
    kvferry_layout_free(NULL);
    kvferry_event_free(NULL);
    kvferry_memory_free(NULL);
    kvferry_text_free(NULL);
    return 0;
}
