/* What SRD does with one work request, a step at a time.
 *
 * A step moves one piece of the data, or tells the target, or tells the
 * initiator. Each step repeats the checks, so a region or a peer that goes away
 * stops a request part way through.
 */
#include "sim.h"

#define PIECE_BYTES 32768
#define RETRY_US 1000
#define LATE_WRITES 32
#define LATE_BYTES 4096

/* Results of a step that are not a completion status. */
#define NO_ANSWER (-1)
#define CONTINUE (-2)

static bool ever_answered[MAX_DEVICES][MAX_NICS];
static enum __attribute__((packed)) { UNCHECKED, UP, DOWN } link_state[MAX_NICS];

/* Pools and staging are this large, and what probes use is not. */
#define CACHE_REGION (1 << 20)

void transport_begin_round(void)
{
	memset(link_state, UNCHECKED, sizeof link_state);
}

static bool link_up(unsigned nic)
{
	if (link_state[nic] == UNCHECKED)
		link_state[nic] = nic_is_down(nic) ? DOWN : UP;
	return link_state[nic] == UP;
}

static unsigned source_qpn(const struct flight *flight)
{
	return flight->qp->verbs.qp_base.qp_num;
}

static struct shared_qp *source_of(const struct flight *flight)
{
	return &world->qps[source_qpn(flight)];
}

static uint64_t length_of(const struct send_entry *request)
{
	uint64_t length = 0;

	if (request->op != OP_SEND)
		return request->local.length;
	if (request->is_inline)
		return request->count;
	for (unsigned i = 0; i < request->count && i < SEND_SPANS; i++)
		length += request->gather[i].length;
	return length;
}

/* Checks the initiator's half of the request and finds its buffers. */
static int check_local(struct flight *flight, struct iovec buffers[SEND_SPANS])
{
	struct send_entry *request = &flight->request;
	const unsigned pd = source_of(flight)->pd;
	const bool rdma = request->op != OP_SEND;

	if (request->op > OP_WRITE || (rdma && (request->is_inline || request->count != 1)) ||
	    request->count > (request->is_inline ? INLINE_BYTES : SEND_SPANS))
		return ST_BAD_OP;
	if (request->ah >= MAX_NICS || !world->pds[pd].handles[request->ah])
		return ST_BAD_AH;
	if (length_of(request) > (rdma ? config.max_rdma : MAX_MESSAGE))
		return ST_TOO_LONG;
	if (request->is_inline) {
		buffers[0] = (struct iovec){ request->bytes, request->count };
		return ST_OK;
	}
	for (unsigned i = 0; i < request->count; i++) {
		const struct span *span = rdma ? &request->local : &request->gather[i];

		buffers[i].iov_len = span->length;
		buffers[i].iov_base = world_translate(pd, span->key & KEY_MASK, span->address, span->length,
						      request->op == OP_READ ? IBV_ACCESS_LOCAL_WRITE : 0);
		if (!buffers[i].iov_base)
			return ST_BAD_LKEY;
		if (rdma && world->regions[span->key % MAX_REGIONS].length >= CACHE_REGION &&
		    nic_has_fault(source_of(flight)->nic, "refuse-cache"))
			return ST_BAD_LKEY;
	}
	return ST_OK;
}

static int check_target(const struct flight *flight)
{
	const struct send_entry *request = &flight->request;
	const struct shared_qp *source = source_of(flight);

	if (!link_up(source->nic) || !link_up(request->ah))
		return NO_ANSWER;
	if (request->dest_qpn >= MAX_QPS)
		return ST_REMOTE_NO_QP;
	const struct shared_qp *target = &world->qps[request->dest_qpn];
	const bool alive = world_alive(target->owner);
	if (target->nic == request->ah && target->orphaned)
		return config.dead_status == ST_UNRESPONSIVE ? NO_ANSWER : (int)config.dead_status;
	ever_answered[source->nic % MAX_DEVICES][request->ah] = true;
	if (!alive || target->nic != request->ah || !target->receiving || target->qkey != request->qkey)
		return ST_REMOTE_NO_QP;
	if (request->op != OP_SEND && !world->pds[target->pd].handles[source->nic])
		return ST_REMOTE_NO_AH;
	if (request->op == OP_WRITE && request->has_imm && source->unsolicited != target->unsolicited)
		return ST_REMOTE_MISMATCH;
	return ST_OK;
}

/* Moves one piece of a read or write. Even an empty one needs a valid key. */
static int move_piece(struct flight *flight, const struct shared_qp *target, struct iovec buffer)
{
	const struct send_entry *request = &flight->request;
	const bool write = request->op == OP_WRITE;
	char *remote = world_translate(target->pd, request->remote.key, request->remote.address, buffer.iov_len,
				       write ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ);

	if (!remote)
		return ST_REMOTE_BAD_ADDRESS;
	const size_t pieces = buffer.iov_len ? (buffer.iov_len - 1) / PIECE_BYTES + 1 : 1;
	const size_t offset = (flight->first_piece + flight->pieces_moved) % pieces * PIECE_BYTES;
	const size_t size = buffer.iov_len - offset < PIECE_BYTES ? buffer.iov_len - offset : PIECE_BYTES;
	int error = world_copy(write, target->owner, &(struct iovec){ (char *)buffer.iov_base + offset, size }, 1,
			       &(struct iovec){ remote + offset, size }, 1);
	if (error)
		return error == ESRCH ? NO_ANSWER : ST_REMOTE_BAD_ADDRESS;
	if (++flight->pieces_moved < pieces)
		return CONTINUE;
	if (!write || !request->has_imm)
		return ST_OK;
	flight->stage = NOTIFYING;
	return CONTINUE;
}

/* Reads the target's next posted receive without consuming it. Returns the
 * number of entries in it, 0 if there is none, or NO_ANSWER. */
static int peek_receive(const struct shared_qp *target, struct recv_entry entries[RECV_SPANS])
{
	const uint16_t posted = target->recv_doorbell - target->recv_taken;
	int count = 0;

	while (count < posted && count < RECV_SPANS && !(count && entries[count - 1].last)) {
		struct recv_entry *slot =
			(struct recv_entry *)target->recv_ring + (target->recv_taken + count) % target->recv_entries;

		if (world_copy(false, target->owner, &(struct iovec){ &entries[count++], sizeof *slot }, 1,
			       &(struct iovec){ slot, sizeof *slot }, 1))
			return NO_ANSWER;
	}
	return count;
}

/* Copies a message into a posted receive. Returns the receiver's status. */
static int scatter(const struct shared_qp *target, const struct recv_entry *entries, int count,
		   const struct iovec buffers[SEND_SPANS], uint64_t length)
{
	struct iovec remote[RECV_SPANS];
	uint64_t room = 0;
	int used = 0;

	for (; used < count && room < length; room += entries[used++].length) {
		const struct recv_entry *entry = &entries[used];

		remote[used].iov_len = entry->length;
		remote[used].iov_base =
			world_translate(target->pd, entry->key, entry->address, entry->length, IBV_ACCESS_LOCAL_WRITE);
		if (!remote[used].iov_base)
			return ST_BAD_LKEY;
	}
	if (room < length)
		return ST_TOO_LONG;
	int error = world_copy(true, target->owner, buffers, SEND_SPANS, remote, used);
	return !error ? ST_OK : error == ESRCH ? NO_ANSWER : ST_BAD_LKEY;
}

/* Delivers a message, or the immediate of a write whose data is all in place. */
static int notify_target(struct flight *flight, const struct shared_qp *target,
			 const struct iovec buffers[SEND_SPANS], uint64_t now)
{
	const struct send_entry *request = &flight->request;
	const struct shared_qp *source = source_of(flight);
	const uint64_t length = length_of(request);
	struct recv_entry entries[RECV_SPANS];
	struct completion entry = {
		.queue = RECV_QUEUE, .op = request->op, .qpn = request->dest_qpn, .source_qpn = source_qpn(flight),
		.ah = world->pds[target->pd].handles[source->nic] ? source->nic : NO_AH,
		.has_imm = request->has_imm, .imm = request->imm, .length_low = length, .length_high = length >> 16,
		.unsolicited = request->op == OP_WRITE && target->unsolicited,
	};
	int count = 0, status = ST_OK;

	if (!entry.unsolicited) {
		count = peek_receive(target, entries);
		if (count == NO_ANSWER)
			return NO_ANSWER;
		if (!count) {
			if (flight->qp->rnr_retry < RNR_RETRY_FOREVER && flight->refusals++ >= flight->qp->rnr_retry)
				return ST_REMOTE_NOT_READY;
			flight->ready_at = now + RETRY_US;
			return CONTINUE;
		}
		entry.id = entries[0].id;
	}
	if (request->op == OP_SEND && (status = scatter(target, entries, count, buffers, length)) == NO_ANSWER)
		return NO_ANSWER;
	if (entry.ah == NO_AH)
		nic_gid(source->nic, entry.source_gid);
	entry.status = status;
	world_complete(target->recv_cq, entry, target->recv_taken + count);
	return status == ST_OK ? ST_OK : status == ST_TOO_LONG ? ST_REMOTE_TOO_SHORT : ST_REMOTE_FAILED;
}

/* The start of a write that timed out, which the network may deliver at any later time. */
static struct late_write {
	unsigned pd, length;
	struct span target;
	char bytes[LATE_BYTES];
} late_writes[LATE_WRITES];

static void delay_write(struct flight *flight)
{
	static unsigned next;
	struct iovec buffers[SEND_SPANS];

	if (flight->request.dest_qpn >= MAX_QPS || check_local(flight, buffers))
		return;
	struct late_write *late = &late_writes[next++ % LATE_WRITES];
	late->pd = world->qps[flight->request.dest_qpn].pd;
	late->target = flight->request.remote;
	late->length = buffers[0].iov_len < LATE_BYTES ? buffers[0].iov_len : LATE_BYTES;
	memcpy(late->bytes, buffers[0].iov_base, late->length);
}

static void deliver_late_writes(void)
{
	for (struct late_write *late = late_writes; late < late_writes + LATE_WRITES; late++) {
		void *target = world_translate(late->pd, late->target.key, late->target.address, late->length,
					       IBV_ACCESS_REMOTE_WRITE);

		if (late->length && target)
			world_copy(true, world->pds[late->pd].owner, &(struct iovec){ late->bytes, late->length }, 1,
				   &(struct iovec){ target, late->length }, 1);
	}
}

static void finish(struct flight *flight, enum status status)
{
	static const char *const names[16] = { "send", "read", "write" };
	const struct send_entry *request = &flight->request;
	const unsigned nic = source_of(flight)->nic;
	struct completion entry = {
		.id = request->id, .status = status, .queue = SEND_QUEUE, .op = request->op, .qpn = source_qpn(flight),
	};

	if (request->op == OP_WRITE && status == ST_UNRESPONSIVE)
		delay_write(flight);
	else if (request->op == OP_WRITE)
		deliver_late_writes();
	if (config.trace)
		note("%s%s of %lu bytes from %u.%u qp %u to %u.%u qp %u: status %u", names[request->op],
		     request->has_imm ? "+imm" : "", length_of(request), nic / MAX_DEVICES, nic % MAX_DEVICES,
		     entry.qpn, request->ah / MAX_DEVICES, request->ah % MAX_DEVICES, request->dest_qpn, status);
	world_complete(flight->qp->verbs.qp_base.send_cq->handle, entry, 0);
	flight->stage = FINISHED;
}

/* Retries until the timeout, so a short outage only delays the request. */
static void wait_for_answer(struct flight *flight, uint64_t now)
{
	const bool known = ever_answered[source_of(flight)->nic % MAX_DEVICES][flight->request.ah];

	if (!flight->give_up_at)
		flight->give_up_at = now + config.timeout_ms * 1000;
	if (now >= flight->give_up_at)
		finish(flight, known ? ST_UNRESPONSIVE : ST_UNREACHABLE);
	else
		flight->ready_at = now + RETRY_US;
}

void transport_step(struct flight *flight, uint64_t now)
{
	struct iovec buffers[SEND_SPANS] = { 0 };
	int result;

	if (config.hollow && flight->request.op != OP_SEND) {
		finish(flight, ST_OK);
		return;
	}
	/* The acknowledgement can be lost too, so a failed request may have had its full effect. */
	if (flight->stage == ACKNOWLEDGING) {
		if (link_up(source_of(flight)->nic) && link_up(flight->request.ah))
			finish(flight, flight->status);
		else
			wait_for_answer(flight, now);
		return;
	}
	if (flight->stage == MOVING && (result = check_local(flight, buffers))) {
		finish(flight, result);
		return;
	}
	if (!(result = check_target(flight))) {
		const struct shared_qp *target = &world->qps[flight->request.dest_qpn];

		if (flight->stage == MOVING && flight->request.op != OP_SEND)
			result = move_piece(flight, target, buffers[0]);
		else
			result = notify_target(flight, target, buffers, now);
	}
	if (result == NO_ANSWER) {
		wait_for_answer(flight, now);
		return;
	}
	flight->give_up_at = 0;
	if (result != CONTINUE) {
		flight->status = result;
		flight->stage = ACKNOWLEDGING;
	}
}
