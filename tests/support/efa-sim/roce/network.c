/* The Ethernet between the adapters: addresses, subnets, gateways and the kernel's neighbour table. */
#include <arpa/inet.h>
#include <limits.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "roce.h"

/* How long the kernel waits for a neighbour's answer (rdma_addr_find_l2_eth_by_grh), and trusts one (base_reachable_time). */
#define RESOLVE_TIMEOUT_US 1000000
#define REACHABLE_US 30000000

static _Atomic uint64_t reachable_until[MAX_DEVICES][MAX_NICS];

/* The adapter's addresses outlast the process, as its host does. */
void network_join(unsigned nic, const char *device_path)
{
	for (unsigned index = 0; index < GID_TABLE; index++) {
		char path[PATH_MAX], text[INET6_ADDRSTRLEN];

		snprintf(path, sizeof path, "%s/ports/1/gids/%u", device_path, index);
		FILE *file = fopen(path, "re");
		if (!file)
			continue;
		if (fscanf(file, "%45s", text) != 1 || inet_pton(AF_INET6, text, &roce->gids[nic][index]) != 1)
			die("%s holds no GID", path);
		fclose(file);
	}
}

static bool has_address(unsigned nic, const union ibv_gid *gid)
{
	for (unsigned index = 0; index < GID_TABLE; index++)
		if (!memcmp(&roce->gids[nic][index], gid, sizeof *gid))
			return true;
	return false;
}

unsigned network_find(const union ibv_gid *gid)
{
	unsigned nic = 0;

	while (nic < NO_NIC && !has_address(nic, gid))
		nic++;
	return nic;
}

/* A subnet is a /24 or a /64. */
static bool is_on_link(unsigned from, const struct ibv_ah_attr *path)
{
	const union ibv_gid *own = &roce->gids[from][path->grh.sgid_index];

	return !memcmp(own, &path->grh.dgid, IN6_IS_ADDR_V4MAPPED(own->raw) ? 15 : 8);
}

/* In this direction alone. An adapter reaches itself without its cable. */
bool network_carries(unsigned from, const struct ibv_ah_attr *path)
{
	const unsigned to = network_find(&path->grh.dgid);

	if (to == from)
		return true;
	return to != NO_NIC && !nic_is_down(from) && !nic_is_down(to) && (is_on_link(from, path) || nic_has_fault(from, "gateway"));
}

/* Without a gateway, the kernel takes any address to be on the adapter's own link, and asks for it there. */
int network_resolve(unsigned from, const struct ibv_ah_attr *path)
{
	static const union ibv_gid unused;
	const unsigned index = path->grh.sgid_index;
	char thread[16] = "", address[INET6_ADDRSTRLEN];

	if (!path->is_global || path->port_num != 1 || index >= GID_TABLE ||
	    !memcmp(&roce->gids[from][index], &unused, sizeof unused))
		return EINVAL;
	if (IN6_IS_ADDR_V4MAPPED(roce->gids[from][index].raw) != IN6_IS_ADDR_V4MAPPED(path->grh.dgid.raw))
		return EINVAL;
	if (!is_on_link(from, path) && nic_has_fault(from, "gateway") && !nic_is_down(from))
		return 0;
	const unsigned to = network_find(&path->grh.dgid);
	if (to != NO_NIC) {
		_Atomic uint64_t *until = &reachable_until[from % MAX_DEVICES][to];

		if (network_carries(from, path))
			*until = roce_now() + REACHABLE_US;
		if (roce_now() < *until)
			return 0;
	}
	prctl(PR_GET_NAME, thread);
	note("no neighbour answers for %s, which blocks thread %s",
	     inet_ntop(AF_INET6, &path->grh.dgid, address, sizeof address), thread);
	usleep(RESOLVE_TIMEOUT_US);
	return ETIMEDOUT;
}
