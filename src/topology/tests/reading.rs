use super::{Family::*, rails, read};
use crate::support::hosts::{Host, Link};
use crate::topology::{Kind, Topology, interfaces};
use std::fs;
use std::os::unix::fs::symlink;

#[test]
fn decoys_carry_nothing() {
    let topology = read(&Host::p6_b200());
    assert_eq!((topology.adapters.len(), topology.carriers(Efa).len(), topology.carriers(Verbs).len()), (10, 8, 0));

    let root = Host::roce(1).with(|host| host.nics[..2].iter_mut().for_each(|nic| nic.link = Link::InfiniBand)).write();
    let write = |path: &str, bytes: &[u8]| fs::write(root.path().join(path), bytes).unwrap();
    write("class/infiniband/mlx5_0/device/vpd", b"\x82\x00VA\x0bSMDL=SW_MNG\x78");
    write("class/infiniband/mlx5_2/node_type", b"4: RNIC\n");
    write("bus/pci/devices/0000:14:00.0/class", b"0x068000\n");
    let topology = Topology::at(root.path());
    let kinds: Vec<_> = topology.adapters[..4].iter().map(|adapter| adapter.kind).collect();
    assert_eq!(kinds, [Kind::NvlinkManager, Kind::Infiniband, Kind::Other, Kind::Roce]);
    assert_eq!((topology.carriers(Verbs).len(), topology.gpus.len()), (6, 7));
}

#[test]
fn efa_is_known_by_its_driver_alone() {
    let root = tempfile::tempdir().unwrap();
    for folder in ["drivers/efa", "devices/0000:10:00.0", "class/infiniband/anything"] {
        fs::create_dir_all(root.path().join(folder)).unwrap();
    }
    symlink("../../drivers/efa", root.path().join("devices/0000:10:00.0/driver")).unwrap();
    symlink("../../../devices/0000:10:00.0", root.path().join("class/infiniband/anything/device")).unwrap();
    let topology = Topology::at(root.path());
    for gpu in [None, Some("0000:53:00.0")] {
        assert_eq!(rails(&topology, Efa, gpu)[0], ["anything"]);
    }
    assert_eq!(topology.warnings(Efa), [""; 0]);
}

#[test]
fn a_software_device_has_no_pci_address_and_each_port_is_an_adapter() {
    let root = Host::roce(1).write();
    let folder = root.path().join("class/infiniband/mlx5_0");
    fs::remove_file(folder.join("device")).unwrap();
    symlink("1", folder.join("ports/2")).unwrap();
    let topology = Topology::at(root.path());
    let rails = topology.rails(Verbs, None, &["mlx5_0".into()]).unwrap();
    let ports: Vec<_> =
        rails.iter().map(|rail| (rail.adapter.port, rail.adapter.pci.is_none(), rail.adapter.mtu)).collect();
    assert_eq!(ports, [(1, true, Some(9000)), (2, true, Some(9000))]);
}

#[test]
fn garbage_is_absent_or_harmless() {
    let root = Host::roce(1).with(|host| host.nics[7].name = "mlx\x1b[2J\n".into()).write();
    let path = |path: &str| root.path().join("class/infiniband").join(path);
    for file in ["0/ports/1/rate", "0/ports/1/gids/3", "0/device/numa_node", "1/ports/1/state", "2/ports/1/link_layer"]
    {
        fs::write(path(&format!("mlx5_{file}")), b"9: \xff\x1b[31m\0NaN Gb/sec").unwrap();
    }
    fs::write(path("mlx5_3/ports/1/rate"), "NaN Gb/sec").unwrap();
    fs::remove_file(path("mlx5_4/ports/1/state")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, path("mlx5_4/ports/1/state"), rustix::fs::Mode::RWXU).unwrap();
    symlink("loop", path("loop")).unwrap();
    fs::write(root.path().join("kvferry-host.json"), "{").unwrap();

    let topology = Topology::at(root.path());
    assert_eq!(rails(&topology, Verbs, None).concat(), ["mlx5_0", "mlx5_3", "mlx5_5", "mlx5_6", "mlx?[2J?"]);
    let carriers = topology.carriers(Verbs);
    let gid = carriers[0].gid(None).unwrap().unwrap();
    assert_eq!((gid.index, gid.subnet, carriers[0].gbps, carriers[2].gbps), (2, None, None, None));
    assert!(topology.warnings(Verbs).concat().contains("its state is ??[31m?NaN"));
    assert!(Topology::at(&root.path().join("nowhere")).adapters.is_empty());
}

#[test]
fn the_loopback_interface_has_its_prefix() {
    assert!(interfaces().contains(&("lo".into(), "127.0.0.1/8".parse().unwrap())));
}
