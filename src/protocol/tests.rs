//! The two machines alone. `agent::simulation` runs them under faults.

use super::*;
use crate::{Mode, Transport};
use std::sync::Arc;
use std::time::{Duration, Instant};

fn pairing(end: End) -> Arc<Pairing> {
    let (deployment, rank, address, parts, chunk_bytes, why) = Default::default();
    Arc::new(Pairing {
        deployment,
        rank,
        address,
        end,
        parts,
        chunk_bytes,
        transport: Transport::Tcp,
        mode: Mode::Read,
        why,
    })
}

#[test]
fn a_lease_of_30_seconds_lasts_30_whichever_clock_is_an_hour_ahead() {
    let (start, hour, lease) = (Instant::now(), Duration::from_secs(3600), Duration::from_secs(30));
    let (source, offer): (Arc<str>, Arc<str>) = ("prefill:1".into(), "r".into());
    for (theirs, ours) in [(start + hour, start), (start, start + hour)] {
        let (mut sender, mut receiver) = (Sender::default(), Receiver::default());
        sender.on_link(0, pairing(End::Prefill { ack_set: vec![0] }));
        let terms = Terms { key: 0, held: Vec::new(), tag: None, timeout: Duration::ZERO };
        sender.offer(&offer, terms, Snapshot::default(), theirs);

        receiver.hold(&source, offer.clone(), lease, ours);
        receiver.on_discovered(&source, Ok([0; 32]), ours);
        let links = vec![(0, pairing(End::Decode { acknowledges: true }))];
        receiver.on_connected([0; 32], Ok(Session { links, rest: Vec::new() }), ours);
        let Some(Action::Send(_, Message::ToSender(hold))) = receiver.actions.pop() else { panic!("it holds nothing") };
        sender.on_message(0, hold, theirs).unwrap();

        sender.on_time(theirs + lease - Duration::from_millis(1));
        assert!(sender.actions.is_empty());
        sender.on_time(theirs + lease);
        assert!(matches!(sender.actions[..], [Action::End(0, Outcome { result: Ok(Ending::Expired), .. })]));
    }
}
