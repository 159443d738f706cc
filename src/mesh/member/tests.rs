//! The orders of events that real sockets make only by chance.

use super::Action::{Close, Dial, Evict, Fail, HandOut, Report, StandBy};
use super::*;
use crate::LinkChange::{Closed, Lost, Resumed, Up};
use crate::LostReason::{Aborted, Evicted, ServerClosed, ServerGone, ServerRestarted, SessionExpired, Unreachable};

#[derive(Clone, Copy, Debug)]
struct Fake {
    process: Process,
    serial: u64,
    certificate: u32,
    connection: u32,
}

const FIRST: Fake = Fake { process: 1, serial: 1, certificate: 0, connection: 0 };
/// The same process's next client.
const AGAIN: Fake = Fake { serial: 2, ..FIRST };
const SECOND: Fake = Fake { process: 2, ..FIRST };

impl PartialEq for Fake {
    fn eq(&self, other: &Self) -> bool {
        self.origin() == other.origin()
    }
}

impl Session for Fake {
    fn name(&self) -> &str {
        "peer"
    }

    fn epoch(&self) -> u64 {
        0
    }

    fn origin(&self) -> Origin {
        Origin { incarnation: self.process, serial: self.serial }
    }

    fn has_credentials_of(&self, other: &Self) -> bool {
        self.certificate == other.certificate
    }

    fn has_connection_of(&self, other: &Self) -> bool {
        self.connection == other.connection
    }
}

enum Step {
    /// The client has its first welcome, from the process of this session.
    Reach(Fake),
    Out(LinkChange),
    In(Fake, LinkChange),
}
use Step::{In, Out, Reach};

const JOINED: Action<Fake> = Report(Change::Joined);
const LEFT: Action<Fake> = Report(Change::Left);

fn down() -> LinkChange {
    LinkChange::Down("cut".into())
}

fn lost(cause: Cause) -> Action<Fake> {
    Report(Change::Lost(cause))
}

fn run(member: &mut Member<Fake>, steps: impl IntoIterator<Item = Step>) -> Vec<Action<Fake>> {
    for step in steps {
        match step {
            Reach(session) => member.on_outbound(&Up, Some(session.process)),
            Out(change) => member.on_outbound(&change, member.server()),
            In(session, change) => member.on_inbound(&session, &change),
        }
    }
    member.take_actions().into_iter().filter(|action| *action != Action::Hurry).collect()
}

fn joined() -> Member<Fake> {
    let mut member = Member::new();
    assert_eq!(run(&mut member, [Reach(FIRST), In(FIRST, Up)]), [Dial, JOINED]);
    member
}

#[test]
fn a_refusal_is_trusted_only_while_the_peers_own_connection_is_down() {
    let mut member = joined();
    run(&mut member, [Out(down()), In(SECOND, Up), In(SECOND, Closed)]);
    assert_eq!(member.advice(), (Outlook::Alive, false));
    run(&mut member, [In(FIRST, down())]);
    assert_eq!(member.advice(), (Outlook::Silent, false));
    let expected = [lost(Cause::Outbound(ServerGone)), Evict(FIRST, ServerGone), StandBy];
    assert_eq!(run(&mut member, [Out(Lost(ServerGone))]), expected);
}

#[test]
fn a_successor_does_not_join_through_a_half_open_client() {
    let mut member = joined();
    assert_eq!(run(&mut member, [In(FIRST, down()), In(SECOND, Up)]), []);
    let expected = [lost(Cause::Replaced), Evict(FIRST, ServerRestarted), Fail(ServerRestarted), Dial, JOINED];
    assert_eq!(run(&mut member, [Out(down()), Reach(SECOND)]), expected);
}

#[test]
fn a_successor_is_spared_if_its_predecessor_never_arrived() {
    for proof in [ServerGone, ServerRestarted, ServerClosed] {
        let steps = [Reach(FIRST), In(SECOND, Up), In(SECOND, down()), Out(down()), Out(Lost(proof.clone()))];
        let actions = run(&mut Member::new(), steps);
        assert!(matches!(actions[..], [Dial, Report(Change::Lost(_)), Dial | StandBy]), "{actions:?}");
    }
}

#[test]
fn a_half_open_session_ends_when_the_server_is_found_restarted() {
    let actions = run(&mut joined(), [In(SECOND, Up), Out(down()), Out(Lost(ServerRestarted)), Reach(SECOND)]);
    assert_eq!(actions, [lost(Cause::Outbound(ServerRestarted)), Evict(FIRST, ServerRestarted), Dial, JOINED]);
}

#[test]
fn a_predecessor_that_never_joined_is_lost_before_its_successor_joins() {
    let actions = run(&mut Member::new(), [In(FIRST, Up), In(SECOND, Up), Reach(SECOND), In(FIRST, down())]);
    assert_eq!(actions, [Dial, lost(Cause::Replaced), Evict(FIRST, ServerRestarted), JOINED]);
}

#[test]
fn a_hello_that_is_read_late_ends_no_later_session() {
    let steps = [Reach(SECOND), In(SECOND, Up), In(FIRST, Up), In(FIRST, down()), In(FIRST, Lost(SessionExpired))];
    assert_eq!(run(&mut Member::new(), steps), [Dial, JOINED]);
    let steps = [Reach(FIRST), In(AGAIN, Up), In(FIRST, Up)];
    assert_eq!(run(&mut Member::new(), steps), [Dial, JOINED, Evict(FIRST, SessionExpired)]);
}

#[test]
fn a_new_session_of_the_same_process_means_that_the_old_one_is_lost() {
    let expected = [lost(Cause::Inbound(SessionExpired)), Evict(FIRST, SessionExpired), JOINED];
    assert_eq!(run(&mut joined(), [In(AGAIN, Up)]), expected);
}

#[test]
fn a_peer_that_takes_us_for_dead_is_not_taken_for_dead_in_turn() {
    assert_eq!(run(&mut joined(), [Out(Lost(ServerRestarted))]), [lost(Cause::Outbound(ServerRestarted)), StandBy]);
}

#[test]
fn a_stray_process_of_the_same_name_changes_nothing() {
    for end in [Closed, Lost(Aborted)] {
        assert_eq!(run(&mut joined(), [In(SECOND, Up), In(FIRST, down()), In(SECOND, end)]), []);
    }
}

#[test]
fn a_process_does_not_give_way_to_another_certificate() {
    for impostor in [SECOND, AGAIN].map(|session| Fake { certificate: 1, ..session }) {
        let steps = [Out(down()), In(FIRST, down()), In(impostor, Up), In(impostor, Closed)];
        assert_eq!(run(&mut joined(), steps), []);
    }
}

#[test]
fn a_break_that_is_heard_of_after_the_resume_is_ignored() {
    let steps = [In(Fake { connection: 1, ..FIRST }, Resumed), In(FIRST, down()), Out(down()), In(SECOND, Up)];
    assert_eq!(run(&mut joined(), steps), []);
}

#[test]
fn an_orderly_exit_is_no_loss_in_either_order() {
    assert_eq!(run(&mut joined(), [In(FIRST, Closed), Out(Lost(ServerClosed))]), [LEFT]);
    assert_eq!(run(&mut joined(), [Out(Lost(ServerClosed)), In(FIRST, Closed)]), [LEFT]);
    assert_eq!(run(&mut joined(), [In(FIRST, Closed), Out(down()), Out(Lost(ServerGone))]), [LEFT]);
}

#[test]
fn a_closed_server_without_a_goodbye_from_its_client_is_a_loss() {
    let expected = [lost(Cause::Outbound(ServerClosed)), Evict(FIRST, ServerClosed), StandBy];
    assert_eq!(run(&mut joined(), [Out(Lost(ServerClosed)), In(FIRST, down())]), expected);
    assert_eq!(run(&mut joined(), [In(FIRST, down()), Out(Lost(ServerClosed))]), expected);
}

#[test]
fn the_client_stays_while_either_connection_is_broken() {
    for (cut, mended) in [(Out(down()), Out(Resumed)), (In(FIRST, down()), In(FIRST, Resumed))] {
        let mut member = joined();
        run(&mut member, [cut]);
        member.close(Closing::Alone);
        assert_eq!((member.why_keep_client(), member.take_actions()), (Some(Why::Broken), vec![]));
        assert_eq!(run(&mut member, [mended]), [Close]);
    }
}

#[test]
fn a_farewell_is_an_orderly_exit_whatever_becomes_of_the_peers_client() {
    for end in [Closed, down()] {
        let mut member = joined();
        member.on_farewell(FIRST.process);
        let mut actions = run(&mut member, [Out(Lost(ServerClosed)), In(FIRST, end)]);
        actions.retain(|action| !matches!(action, Evict(..)));
        assert_eq!((actions, member.why_keep_server()), (vec![LEFT], None));
    }
}

#[test]
fn closing_together_does_not_wait_for_a_peer_that_cannot_be_told() {
    let mut member = joined();
    run(&mut member, [Out(down()), In(FIRST, down()), Out(Lost(SessionExpired)), In(FIRST, Lost(SessionExpired))]);
    member.close(Closing::Together);
    assert_eq!(run(&mut member, [Out(Closed), In(AGAIN, Up)]), [Close]);
    assert_eq!(member.why_keep_server(), None);
}

#[test]
fn an_arrival_is_answered_with_one_client_that_may_give_up() {
    let (mut member, gave_up) = (Member::new(), || Out(Lost(Unreachable("refused".into()))));
    run(&mut member, [gave_up()]);
    assert_eq!(run(&mut member, [In(FIRST, Up)]), [HandOut]);
    assert!(matches!(run(&mut member, [gave_up()])[..], [Report(_), StandBy]));
}

#[test]
fn a_death_is_reported_once_however_often_it_is_declared() {
    let mut member = joined();
    member.declare_dead();
    member.declare_dead();
    member.redial();
    let mut actions = run(&mut member, [Out(Lost(Unreachable("refused".into()))), In(FIRST, Lost(Evicted))]);
    actions.retain(|action| matches!(action, Report(_) | Evict(..)));
    assert_eq!(actions, [lost(Cause::Declared), Evict(FIRST, Evicted)]);
}

#[test]
fn a_peer_that_moves_keeps_the_session_of_its_successor() {
    let mut member = joined();
    run(&mut member, [In(SECOND, Up)]);
    member.relocate();
    let expected = [lost(Cause::Replaced), Evict(FIRST, ServerRestarted), Fail(ServerRestarted), Dial, JOINED];
    assert_eq!(run(&mut member, [Reach(SECOND)]), expected);
}

#[test]
fn a_process_that_a_move_has_replaced_says_nothing_about_its_successor() {
    for end in [Closed, down()] {
        let mut member = joined();
        member.relocate();
        member.take_actions();
        assert_eq!(run(&mut member, [In(AGAIN, Up), In(AGAIN, end)]), []);
        assert_eq!((member.advice(), member.why_absent()), ((Outlook::Unknown, false), Some(Why::Dialling(None))));
    }
}
