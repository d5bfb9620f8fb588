//! ARP and neighbour discovery.

use ipnet::IpNet;

use super::frames::*;
use super::rig::*;
use crate::{DirectRule, Settings};

/// Lets the host and the family's peer in.
fn reachable(family: Family) -> Settings {
    let rules = vec![
        DirectRule::FromHost(80..=80),
        DirectRule::FromNetwork(IpNet::from(family.peer), 80..=80),
    ];
    Settings { rules, addresses: vec![family.own], ..usual() }
}

#[test]
fn every_neighbour_has_the_links_mac() {
    let mut rig = Rig::new(&usual());
    for family in FAMILIES {
        let own = (OWN_MAC, family.own);
        for target in [family.peer, family.remote] {
            let expected = answer((LINK_MAC, target), own);
            assert_eq!(rig.send(&question(own, target)), Fate::Redirected(expected.clone()));
            let padded = [question(own, target), vec![0; 18]].concat();
            assert_eq!(rig.send(&padded), Fate::Redirected(expected));
        }
    }
    assert_eq!(rig.events(), []);
}

#[test]
fn checks_for_a_duplicate_address_meet_silence() {
    let mut rig = Rig::new(&usual());
    for (case, frame) in [
        ("probe", question((OWN_MAC, ip("0.0.0.0")), V4.own)),
        ("announcement", question((OWN_MAC, V4.own), V4.own)),
        ("gratuitous reply", answer((OWN_MAC, V4.own), (BROADCAST, V4.own))),
        ("duplicate address detection", question((OWN_MAC, ip("::")), V6.own)),
        ("unsolicited advertisement", answer((OWN_MAC, V6.own), (BROADCAST, ip("ff02::1")))),
    ] {
        assert_eq!(rig.send(&frame), Fate::Dropped, "{case}");
    }
    assert_eq!(rig.events(), []);
}

#[test]
fn only_those_who_may_connect_can_ask_for_the_sandbox() {
    let mut rig = Rig::new(&usual());
    for family in FAMILIES {
        let open = reachable(family);
        let quarantined = Settings { quarantined: true, ..open.clone() };
        #[rustfmt::skip]
        let table = [
            ("the host",          &open,        HOST,      family.stranger, family.own,      true),
            ("a listed peer",     &open,        NEIGHBOUR, family.peer,     family.own,      true),
            ("a stranger",        &open,        NEIGHBOUR, family.stranger, family.own,      false),
            ("for another",       &open,        HOST,      family.peer,     family.stranger, false),
            ("without rules",     &usual(),     HOST,      family.peer,     family.own,      false),
            ("during quarantine", &quarantined, HOST,      family.peer,     family.own,      false),
        ];
        for (case, settings, origin, asker, target, passes) in table {
            rig.attach(SANDBOX, settings);
            let fate = |frame| if passes { Fate::Continued(frame) } else { Fate::Dropped };
            let question = question((PEER_MAC, asker), target);
            assert_eq!(rig.receive(origin, &question), fate(question), "{case}");
            let answer = answer((OWN_MAC, target), (PEER_MAC, asker));
            assert_eq!(rig.send(&answer), fate(answer), "{case}");
        }
    }
}

#[test]
fn an_answer_goes_to_the_asker_alone_and_says_only_the_truth() {
    for (family, mac_offset) in [(V4, 22), (V6, 80)] {
        let mut rig = Rig::new(&reachable(family));
        let (own, asker) = ((OWN_MAC, family.own), (PEER_MAC, family.peer));
        rig.receive(NEIGHBOUR, &question(asker, family.own));
        let honest = answer(own, asker);
        let with_mac_at = |offset: usize, mac: Mac| {
            [&honest[..offset], &mac, &honest[offset + mac.len()..]].concat()
        };
        assert_eq!(rig.send(&with_mac_at(0, BROADCAST)), Fate::Continued(honest.clone()));
        for (case, frame) in [
            ("to another", answer(own, (PEER_MAC, family.stranger))),
            ("for another's address", answer((OWN_MAC, family.stranger), asker)),
            ("from another MAC", answer((OTHER_MAC, family.own), asker)),
            ("naming another MAC", with_mac_at(mac_offset, OTHER_MAC)),
            ("with cargo", [honest.clone(), vec![7; 100]].concat()),
        ] {
            assert_eq!(rig.send(&frame), Fate::Dropped, "{case}");
        }
        rig.configure(&Settings { quarantined: true, ..reachable(family) });
        assert_eq!(rig.send(&honest), Fate::Dropped);
    }
}

#[test]
fn an_advertisement_may_leave_its_mac_out() {
    let mut rig = Rig::new(&reachable(V6));
    rig.receive(HOST, &question((PEER_MAC, V6.peer), V6.own));
    let whole = answer((OWN_MAC, V6.own), (PEER_MAC, V6.peer));
    let bare = &whole[..whole.len() - 8];
    assert_eq!(rig.send(bare), Fate::Continued(bare.to_vec()));
}

#[test]
fn a_sandbox_that_has_never_sent_is_asked_for_its_mac_before_it_is_dialled() {
    let mut rig = Rig::new(&Settings { addresses: vec![V4.own], ..usual() });
    let (own, gateway) = ((OWN_MAC, V4.own), (LINK_MAC, V4.remote));
    let opening = V4.tcp(443, SYN);
    let dial = |nth| opening.source(alias(SANDBOX, V4, nth)).reversed().frame();
    let asked = Fate::Redirected([question(gateway, V4.own), vec![0; 18]].concat());
    assert_eq!(rig.reply(&dial(1)), Fate::Dropped);
    assert_eq!(rig.reply(&dial(0)), asked);

    assert_eq!(rig.send(&answer((OWN_MAC, V4.stranger), gateway)), Fate::Dropped);
    assert_eq!(rig.reply(&dial(0)), asked, "only its own address counts");
    assert_eq!(rig.send(&answer(own, gateway)), Fate::Dropped);
    assert_eq!(rig.reply(&dial(0)), opening.reversed().redirected());

    rig.configure(&Settings { quarantined: true, ..usual() });
    assert_eq!(rig.reply(&dial(0)), Fate::Dropped);
}
