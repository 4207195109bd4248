use super::{Family::*, assert_mentions, rails, read, shares};
use crate::Code;
use crate::support::hosts::{Host, Link};
use std::collections::HashSet;

#[test]
fn each_gpu_of_a_whole_host_has_its_own_adapters() {
    let efa = [(Host::p5(), 4), (Host::p5en(), 2), (Host::p6_b200(), 1), (Host::p6_b300(), 2)];
    for (host, family, each) in efa.map(|(host, each)| (host, Efa, each)).into_iter().chain([(Host::roce(1), Verbs, 1)])
    {
        let names: Vec<_> = host.nics.iter().map(|nic| nic.name.as_str()).collect();
        let expected: Vec<_> = names.chunks(each).take(8).map(|share| share.join(" ")).collect();
        assert_eq!(shares(&host, family), expected);
    }
}

#[test]
fn a_renumbered_gpu_is_found_by_its_address_however_cuda_spells_it() {
    let topology = read(&Host::p5());
    let [near, far] = rails(&topology, Efa, Some("0000:64:00.0"));
    assert_eq!((near.join(" ").as_str(), far.len()), ("rdmap96s0 rdmap97s0 rdmap98s0 rdmap99s0", 28));
    for spelling in ["0000:CA:00.0", "00000000:CA:00.0", "00000000:ca:00.0"] {
        assert_eq!(rails(&topology, Efa, Some(spelling))[0], ["rdmap198s0", "rdmap199s0", "rdmap200s0", "rdmap201s0"]);
    }
}

#[test]
fn far_rails_come_by_switch_then_by_node_and_ranks_start_at_different_ones() {
    let [_, far] = rails(&read(&Host::p5en()), Efa, Some("0000:5a:00.0"));
    assert_eq!(far[..2], ["rdmap85s0", "rdmap86s0"]);

    let host = Host::roce(1);
    let topology = read(&host);
    let far: Vec<_> = host.gpus.iter().map(|gpu| rails(&topology, Verbs, Some(&gpu.address()))[1].clone()).collect();
    assert_eq!(far.iter().map(|far| &far[0]).collect::<HashSet<_>>().len(), 8);
    assert!(far[5][..3].iter().all(|name| name.as_str() >= "mlx5_4"), "{:?}", far[5]);
}

#[test]
fn a_missing_card_shifts_the_names_but_no_other_gpus_rail() {
    let host = Host::roce(7).with_storage_nic(7).without_card(2);
    let topology = read(&host);
    let third_bytes = host.gpus.iter().map(|gpu| {
        let rails = topology.rails(Verbs, Some(&gpu.address()), &[]).unwrap();
        assert!(rails[0].near && !rails[1].near);
        rails[0].adapter.gid(None).unwrap().unwrap().address.to_string().split('.').nth(2).unwrap().to_owned()
    });
    assert_eq!(third_bytes.collect::<String>(), "01034567");
    assert_eq!(shares(&host, Verbs)[2..4], ["mlx5_0", "mlx5_2"]);
}

#[test]
fn a_port_that_cannot_work_is_left_out_and_its_gpu_borrows_on_its_node() {
    let host = Host::roce(1).with(|host| {
        host.nics[0].has_node = false;
        host.nics[4].up = false;
        host.nics[5].gids.clear();
    });
    assert_eq!(shares(&host, Verbs).join(",").replace("mlx5_", ""), "1,1,2,3,6,7,6,7");
    assert_eq!(rails(&read(&host), Verbs, None).concat().len(), 5);
}

#[test]
fn the_gpus_of_a_switch_split_what_is_left_of_its_adapters() {
    assert_eq!(shares(&Host::p5en().without_card(0), Efa)[..2], ["rdmap86s0", "rdmap87s0 rdmap88s0"]);
    assert_eq!(shares(&Host::p6_b200().without_card(0), Efa)[..2], ["rdmap80s0", "rdmap80s0"]);
}

#[test]
fn a_storage_adapter_is_far_unless_the_host_has_no_gpu() {
    let host = Host::roce(1).with_storage_nic(1);
    assert_eq!(rails(&read(&host), Verbs, None)[1], ["mlx5_8"]);
    assert_eq!(rails(&read(&host.with(|host| host.gpus.clear())), Verbs, None)[0].len(), 9);
}

#[test]
fn switches_decide_where_numa_nodes_are_unknown() {
    let host = Host::p5en().with(|host| {
        host.gpus.iter_mut().chain(host.nics.iter_mut().map(|nic| &mut nic.slot)).for_each(|slot| slot.numa = -1);
    });
    assert_eq!(read(&host).gpus[0].numa, None);
    assert_eq!(shares(&host, Efa), shares(&Host::p5en(), Efa));
}

#[test]
fn numa_nodes_decide_where_there_are_no_switches() {
    let host = Host::roce(1).with(|host| {
        host.nics.iter_mut().for_each(|nic| nic.slot.root += 1);
        host.nics.iter_mut().for_each(|nic| nic.slot.numa = 1 - nic.slot.numa);
    });
    assert_eq!(shares(&host, Verbs).join(",").replace("mlx5_", ""), "4,5,6,7,0,1,2,3");
}

#[test]
fn gpus_that_sysfs_lacks_get_a_share_and_not_all_the_same() {
    let topology = read(&Host::p5());
    let share = |gpu: &str| rails(&topology, Efa, Some(gpu))[0].clone();
    let shares: HashSet<_> = (1..9).map(|bus| share(&format!("0001:{bus}0:00.0"))).collect();
    assert!(shares.len() > 3 && shares.iter().all(|share| share.len() == 4), "{shares:?}");
    assert_eq!(share("no address").len(), 4);
}

#[test]
fn named_adapters_are_exactly_the_rails() {
    let sparse = [4, 8, 10, 16, 20, 22, 24, 26];
    let host =
        Host::roce(1).with(|host| (0..8).for_each(|rail| host.nics[rail].name = format!("mlx5_{}", sparse[rail])));
    assert_eq!(shares(&host, Verbs), sparse.map(|number| format!("mlx5_{number}")));

    let topology = read(&host);
    let named = ["mlx5_4", "mlx5_22:1", "mlx5_4:1"].map(String::from);
    let rails = topology.rails(Verbs, Some(&host.gpus[5].address()), &named).unwrap();
    let rails: Vec<_> = rails.iter().map(|rail| (rail.adapter.name.as_str(), rail.near)).collect();
    assert_eq!(rails, [("mlx5_22", true), ("mlx5_4", true)]);
}

#[test]
fn a_wrong_name_is_answered_with_what_there_is() {
    let topology = read(&Host::roce(1).with(|host| {
        host.nics[1].up = false;
        host.nics[2].link = Link::Efa(0xefa1);
    }));
    for name in ["mlx5_9", "mlx5_0:2", "mlx5_1", "mlx5_2", "mlx5", ""] {
        let error = topology.rails(Verbs, None, &["mlx5_0".into(), name.into()]).unwrap_err();
        assert_eq!(error.code(), Code::Config);
        assert_mentions(error, &[&format!("{name:?}"), "mlx5_0:1 [RoCE], mlx5_1:1 [RoCE, down], mlx5_2 [EFA]"]);
    }
}

#[test]
fn no_rail_at_all_says_what_was_seen_and_what_to_do() {
    let dark = Host::roce(1).with(|host| host.nics.iter_mut().for_each(|nic| nic.up = false));
    for (host, family, parts) in [
        (Host::default(), Efa, ["this host has none", "load the efa driver"]),
        (Host::p6_b200(), Verbs, ["ibp115s0f0:1 [NVLink manager]", "another transport"]),
        (dark, Verbs, ["mlx5_7:1 [RoCE, down]", "check its cable"]),
    ] {
        let error = read(&host).rails(family, None, &[]).unwrap_err();
        assert_eq!(error.code(), Code::Unavailable);
        assert_mentions(error, &parts);
    }
}
