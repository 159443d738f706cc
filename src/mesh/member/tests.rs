//! The orders of events that real sockets make only by chance.

use super::Action::{Abort, Dial, Evict, Report};
use super::*;
use crate::LinkChange::{Closed, Lost, Resumed, Up};
use crate::LostReason::{Aborted, Evicted, ServerClosed, ServerGone, ServerRestarted, Unreachable};

#[derive(Clone, Copy, Debug)]
struct Fake {
    session: u32,
    certificate: u32,
    connection: u32,
}

const FIRST: Fake = Fake { session: 1, certificate: 0, connection: 0 };
const SECOND: Fake = Fake { session: 2, ..FIRST };

impl PartialEq for Fake {
    fn eq(&self, other: &Self) -> bool {
        self.session == other.session
    }
}

impl Session for Fake {
    fn name(&self) -> &str {
        "peer"
    }

    fn epoch(&self) -> u64 {
        0
    }

    fn has_credentials_of(&self, other: &Self) -> bool {
        self.certificate == other.certificate
    }

    fn has_connection_of(&self, other: &Self) -> bool {
        self.connection == other.connection
    }
}

enum Step {
    Out(LinkChange),
    In(Fake, LinkChange),
}
use Step::{In, Out};

fn down() -> LinkChange {
    LinkChange::Down("cut".into())
}

fn lost(cause: Cause) -> Action<Fake> {
    Report(Change::Lost(cause))
}

fn run(member: &mut Member<Fake>, steps: impl IntoIterator<Item = Step>) -> Vec<Action<Fake>> {
    for step in steps {
        match step {
            Out(change) => member.on_outbound(&change),
            In(session, change) => member.on_inbound(&session, &change),
        }
    }
    member.take_actions()
}

fn joined() -> Member<Fake> {
    let mut member = Member::new();
    assert_eq!(run(&mut member, [Out(Up), In(FIRST, Up)]), [Dial, Report(Change::Joined)]);
    member
}

#[test]
fn a_refusal_ends_the_session_even_before_its_connection_is_found_broken() {
    let actions = run(&mut joined(), [Out(down()), Out(Lost(ServerGone))]);
    assert_eq!(actions, [Evict(FIRST), lost(Cause::Outbound(ServerGone))]);
}

#[test]
fn a_successor_that_arrives_before_the_proof_of_death_is_spared() {
    for proof in [ServerGone, ServerRestarted] {
        let steps = [Out(down()), In(FIRST, down()), In(SECOND, Up), In(SECOND, down()), Out(Lost(proof))];
        assert_eq!(run(&mut joined(), steps), [lost(Cause::Replaced), Evict(FIRST), Dial]);
    }
}

#[test]
fn a_successor_is_spared_if_its_predecessor_never_arrived() {
    for proof in [ServerGone, ServerRestarted, ServerClosed] {
        let steps = [Out(Up), Out(down()), In(SECOND, Up), Out(Lost(proof.clone()))];
        assert_eq!(run(&mut Member::new(), steps), [Dial, lost(Cause::Outbound(proof)), Dial]);
    }
}

#[test]
fn a_half_open_session_ends_when_the_server_is_found_restarted() {
    let actions = run(&mut joined(), [In(SECOND, Up), Out(down()), Out(Lost(ServerRestarted)), Out(Up)]);
    assert_eq!(actions, [Evict(FIRST), lost(Cause::Outbound(ServerRestarted)), Dial, Report(Change::Joined)]);
}

#[test]
fn a_predecessor_whose_hello_is_read_late_does_not_end_its_successor() {
    let steps = [Out(Up), In(SECOND, Up), In(FIRST, Up), In(FIRST, down()), Out(down()), Out(Lost(ServerRestarted))];
    assert!(!run(&mut Member::new(), steps).contains(&Evict(SECOND)));
}

#[test]
fn a_stray_process_of_the_same_name_changes_nothing() {
    for end in [Closed, Lost(Aborted)] {
        assert_eq!(run(&mut joined(), [In(SECOND, Up), In(SECOND, end)]), []);
    }
}

#[test]
fn a_session_does_not_give_way_to_another_certificate() {
    assert_eq!(
        run(&mut joined(), [In(FIRST, down()), In(Fake { certificate: 1, ..SECOND }, Up), In(FIRST, Resumed)]),
        []
    );
}

#[test]
fn a_break_that_is_heard_of_after_the_resume_is_ignored() {
    let steps = [In(Fake { connection: 1, ..FIRST }, Resumed), In(FIRST, down()), In(SECOND, Up)];
    assert_eq!(run(&mut joined(), steps), []);
}

#[test]
fn an_orderly_exit_is_no_loss_in_either_order() {
    assert_eq!(run(&mut joined(), [In(FIRST, Closed), Out(Lost(ServerClosed))]), [Report(Change::Left)]);
    assert_eq!(run(&mut joined(), [Out(Lost(ServerClosed)), In(FIRST, Closed)]), [Report(Change::Left)]);
    assert_eq!(run(&mut joined(), [In(FIRST, Closed), Out(down()), Out(Lost(ServerGone))]), [Report(Change::Left)]);
}

#[test]
fn a_closed_server_without_a_goodbye_from_its_client_is_a_loss() {
    let expected = [lost(Cause::Outbound(ServerClosed)), Evict(FIRST)];
    assert_eq!(run(&mut joined(), [Out(Lost(ServerClosed)), In(FIRST, down())]), expected);
    assert_eq!(run(&mut joined(), [In(FIRST, down()), Out(Lost(ServerClosed))]), expected);
}

#[test]
fn a_session_that_has_outlived_a_stale_server_survives_a_cut() {
    let mut member = joined();
    run(&mut member, [Out(Lost(ServerClosed))]);
    member.redial();
    assert_eq!(run(&mut member, [Out(Up), In(FIRST, down())]), [Dial]);
}

#[test]
fn the_client_stays_while_either_connection_is_broken() {
    for (cut, mended) in [(Out(down()), Out(Resumed)), (In(FIRST, down()), In(FIRST, Resumed))] {
        let mut member = joined();
        run(&mut member, [cut]);
        assert_eq!(member.why_keep_client(), Some(Why::Broken));
        run(&mut member, [mended]);
        assert_eq!(member.why_keep_client(), None);
    }
}

#[test]
fn a_worker_that_is_evicted_does_not_dial_again() {
    assert_eq!(run(&mut joined(), [Out(Lost(Evicted)), In(FIRST, Lost(Aborted))]), [lost(Cause::Outbound(Evicted))]);
}

#[test]
fn an_arrival_is_answered_with_one_dial() {
    let (mut member, gave_up) = (Member::new(), || Out(Lost(Unreachable("refused".into()))));
    run(&mut member, [gave_up()]);
    assert_eq!(run(&mut member, [In(FIRST, Up)]), [Dial]);
    assert!(!run(&mut member, [gave_up()]).contains(&Dial));
}

#[test]
fn a_death_is_reported_once_however_often_it_is_declared() {
    let mut member = joined();
    member.declare_dead();
    member.declare_dead();
    let actions = run(&mut member, [Out(Lost(Aborted)), In(FIRST, Lost(Evicted))]);
    assert_eq!(actions, [lost(Cause::Declared), Evict(FIRST), Abort]);
}

#[test]
fn a_peer_that_moves_keeps_the_session_of_its_successor() {
    let mut member = joined();
    run(&mut member, [In(SECOND, Up)]);
    member.relocate();
    assert_eq!(run(&mut member, [Out(Up)]), [lost(Cause::Replaced), Evict(FIRST), Dial, Report(Change::Joined)]);
}
