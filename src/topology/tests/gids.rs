use super::{assert_mentions, read};
use crate::Code;
use crate::support::hosts::{Host, Link};
use crate::topology::Adapter;

fn port(table: &[(u32, u8, &str)]) -> Adapter {
    let mut host = Host::roce(1);
    host.nics.truncate(1);
    host.nics[0].gids = table.iter().map(|&(index, version, net)| (index, version, net.into())).collect();
    read(&host).adapters.remove(0)
}

#[test]
fn the_most_routable_gid_is_chosen_wherever_it_is() {
    let mut table = vec![
        (12, 2, "10.0.1.7/24", Some("10.0.1.0/24")),
        (4, 2, "fd00::7/64", Some("fd00::/64")),
        (3, 1, "10.1.1.7/16", Some("10.1.0.0/16")),
        (2, 1, "fd01::7/48", Some("fd01::/48")),
        (1, 2, "fe80::7/64", None),
        (0, 1, "fe80::7/64", None),
    ];
    while let Some(&(index, .., subnet)) = table.first() {
        let entries: Vec<_> = table.iter().map(|&(index, version, net, _)| (index, version, net)).collect();
        let gid = port(&entries).gid(None).unwrap().unwrap();
        assert_eq!((gid.index, gid.subnet), (index, subnet.map(|net| net.parse().unwrap())));
        table.remove(0);
    }
    assert_mentions(port(&[]).gid(None).unwrap_err(), &["mlx5_0:1 has no GID", "IP address"]);
}

#[test]
fn the_usual_tables_give_index_3_5_or_1() {
    let chosen = |adapter: &Adapter| adapter.gid(None).unwrap().unwrap().to_string();
    assert_eq!(chosen(&read(&Host::roce(7)).adapters[1]), "3: 10.0.1.7 (v2)");
    let moved = port(&[(1, 2, "fe80::7/64"), (3, 2, "169.254.0.7/16"), (4, 1, "10.0.1.7/24"), (5, 2, "10.0.1.7/24")]);
    assert_eq!(chosen(&moved), "5: 10.0.1.7 (v2)");
    assert_eq!(chosen(&port(&[(0, 2, "fe80::7/64"), (1, 2, "fd00::7/64")])), "1: fd00::7 (v2)");
}

#[test]
fn a_pinned_index_is_obeyed_and_an_empty_one_shows_the_table() {
    let port = port(&[(0, 1, "fe80::7/64"), (5, 2, "10.0.1.7/24")]);
    assert_eq!(port.gid(Some(0)).unwrap().unwrap().index, 0);
    let error = port.gid(Some(3)).unwrap_err();
    assert_eq!(error.code(), Code::Config);
    assert_mentions(error, &["mlx5_0:1", "index 3", "0: fe80::7 (v1), 5: 10.0.1.7 (v2)"]);
}

#[test]
fn efa_and_infiniband_have_no_gid_to_choose() {
    for link in [Link::Efa(0xefa1), Link::InfiniBand] {
        let topology = read(&Host::roce(1).with(|host| host.nics[0].link = link));
        assert_eq!((topology.adapters[0].gid(Some(3)), topology.adapters[0].obstacle()), (Ok(None), None));
    }
}
