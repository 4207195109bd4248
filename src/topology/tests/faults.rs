use super::{Family, Family::*, assert_mentions, read};
use crate::support::hosts::Host;

#[track_caller]
fn assert_warns_once(host: Host, family: Family, parts: &[&str]) {
    let warnings = read(&host).warnings(family);
    assert_eq!(warnings.len(), 1, "{warnings:?}");
    assert_mentions(&warnings[0], parts);
}

#[test]
fn whole_hosts_give_no_warning() {
    let one_gpu = Host::p5().with(|host| (host.gpus, host.nics) = (host.gpus[..1].into(), host.nics[..1].into()));
    let poor_storage = Host::roce(1).with_storage_nic(1).with(|host| host.nics[8].mtu = 1500);
    for host in [Host::p5(), Host::p5en(), Host::p6_b200(), Host::p6_b300(), Host::default(), one_gpu, poor_storage] {
        let topology = read(&host);
        assert_eq!([Efa, Verbs].map(|family| topology.warnings(family)).concat(), [""; 0]);
    }
}

#[test]
fn a_host_short_of_adapters_is_reported() {
    assert_warns_once(Host::p5().with(|host| host.nics.clear()), Efa, &["0 of the 32", "p5 ", "every network card"]);
    assert_warns_once(Host::p5en().without_card(3), Efa, &["15 of the 16", "p5en"]);
    assert_warns_once(Host::p6_b200().without_card(3), Efa, &["7 of the 8", "p6-b200"]);
    let half = Host::p6_b300().with(|host| host.nics.retain(|nic| nic.slot.bus % 2 == 0));
    assert_warns_once(half, Efa, &["8 of the 16", "p6-b300"]);
    assert_warns_once(Host::roce(1).without_card(2), Verbs, &["have 1", "but GPU 0000:34:00.0 has 0;"]);
}

#[test]
fn each_fault_of_a_port_is_one_warning_with_its_fix() {
    let warns = |change: fn(&mut crate::support::hosts::Nic), parts: &[&str]| {
        assert_warns_once(Host::roce(1).with(|host| change(&mut host.nics[1])), Verbs, parts);
    };
    warns(|nic| (nic.up, nic.gbps, nic.mtu) = (false, 40, 1500), &["mlx5_1:1 is down", "enp35s0 is up"]);
    warns(|nic| nic.gids.truncate(2), &["mlx5_1:1 has no routable GID", "1: fe80::23", "give enp35s0"]);
    warns(|nic| nic.gids.clear(), &["it has none", "give enp35s0"]);
    warns(|nic| nic.mtu = 4096, &["4096 on enp35s0 (mlx5_1:1)", "4200"]);
    warns(|nic| nic.gbps = 200, &["400 Gb/s", "but mlx5_1:1 at 200 Gb/s;"]);
    warns(|nic| nic.has_node = false, &["mlx5_1:1 (uverbs1)", "/dev/infiniband"]);
}
