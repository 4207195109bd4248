/* The adapters' thread: steps each queue pair in turn, and raises the events that are due in its process. */
#include <linux/futex.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "roce.h"

#define NEVER UINT64_MAX

struct roce_qp *roce_qps;
struct roce_cq *roce_cqs;
static _Atomic unsigned self;

uint64_t roce_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000ull + now.tv_nsec / 1000;
}

void roce_wake(unsigned process)
{
	if (!atomic_exchange(&roce->doorbells[process], 1))
		syscall(SYS_futex, &roce->doorbells[process], FUTEX_WAKE, 1);
}

static void sleep_until(uint64_t time)
{
	const struct timespec deadline = { time / 1000000, time % 1000000 * 1000 };

	syscall(SYS_futex, &roce->doorbells[self], FUTEX_WAIT_BITSET, 0, time == NEVER ? NULL : &deadline, NULL,
		FUTEX_BITSET_MATCH_ANY);
}

static void raise_event(struct roce_qp *qp, enum ibv_event_type type)
{
	qp->unread_events |= 1u << type;
	eventfd_write(qp->verbs.context->async_fd, 1);
}

static void announce_error(struct roce_qp *qp)
{
	struct receive receive;

	qp->error_announced = true;
	if (qp->shared->refused_access)
		raise_event(qp, IBV_EVENT_QP_ACCESS_ERR);
	if (qp->verbs.srq) {
		raise_event(qp, IBV_EVENT_QP_LAST_WQE_REACHED);
		return;
	}
	while (ring_take_receive(qp->shared->recv_ring, &receive)) {
		const struct ibv_wc flushed = { .wr_id = receive.wr_id, .status = IBV_WC_WR_FLUSH_ERR, .qp_num = qp->verbs.qp_num };

		ring_complete(qp->shared->recv_cq, flushed, false);
	}
}

static void announce_completions(struct roce_cq *cq)
{
	struct ring *ring = &roce->rings[cq->verbs.handle];

	if (ring->event_due && cq->verbs.channel &&
	    write(OUTER(cq->verbs.channel, struct sim_channel, verbs)->write_fd, &cq, sizeof cq) < 0)
		die("cannot signal a completion channel: %m");
	ring->event_due = false;
}

/* Returns when the next round is due. */
static uint64_t run_round(uint64_t now)
{
	uint64_t next = NEVER;

	for (struct roce_qp *qp = roce_qps; qp; qp = qp->next) {
		roce_step(qp, now);
		if (qp->shared->attr.qp_state == IBV_QPS_ERR && !qp->error_announced)
			announce_error(qp);
		if (oldest_request(qp) && qp->head.ready_at < next)
			next = qp->head.ready_at;
	}
	for (struct roce_cq *cq = roce_cqs; cq; cq = cq->next)
		announce_completions(cq);
	return next;
}

static void *run(void *unused)
{
	prctl(PR_SET_NAME, "roce-sim");
	for (;;) {
		roce->doorbells[self] = 0;
		world_lock();
		const uint64_t next = run_round(roce_now());
		world_unlock();
		if (next > roce_now())
			sleep_until(next);
	}
	return NULL;
}

/* A forked child has no engine and none of its parent's queues. */
static void forget_parent(void)
{
	self = 0;
	roce_qps = NULL;
	roce_cqs = NULL;
}

__attribute__((constructor)) static void prepare_for_fork(void)
{
	pthread_atfork(NULL, NULL, forget_parent);
}

unsigned roce_start(void)
{
	const unsigned process = engine_start();
	sigset_t all, before;
	pthread_t thread;

	if (atomic_exchange(&self, process))
		return process;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	if ((errno = pthread_create(&thread, NULL, run, NULL)))
		die("cannot start the RoCE adapters' thread: %m");
	pthread_detach(thread);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return process;
}
