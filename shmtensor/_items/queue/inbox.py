"""A consumer's end of a queue: it reads notes, and opens the slots that they name."""

from typing import Any

from shmtensor._items import arena_layout, claims, messages, undecodable
from shmtensor._items.arena_layout import ID_IN_NOTE
from shmtensor._items.codecs import Coder
from shmtensor._items.queue.queue_layout import FIRST_HAND, IS_AWAITED, NOTE, OLD_TAKING
from shmtensor._items.queue.shared import End, Shared
from shmtensor._items.receiver import ReadersArena, Receiver, Use
from shmtensor._os import locks
from shmtensor._os.finalizer import Finalized
from shmtensor.errors import NotFoundError, OutOfSpaceError

NOTHING: Any = object()  # what an empty queue gives, since None may be an item

_NO_NOTE = bytes(NOTE)


class Hand:
    """A place in the header for one note. Within this process, one `Taking` has it at a time."""

    def __init__(self, number: int, note: memoryview) -> None:
        self.number = number
        self.note = note
        self.line: claims.Line = []
        self.is_ours = False  # whether this process has its lock


class Taking:
    """How far one call of `get` has come. The call keeps this until it has returned."""

    inbox: "Inbox | None" = None
    hand: Hand | None = None  # if it has a note, the call must deliver that or give it back
    use: Use = None

    def give_back(self) -> None:
        """After an exception, wherever it came from: leave the item for the next `get`."""
        if self.inbox and not self.inbox.is_inherited:
            self.inbox.give_back(self)


class Inbox(End):
    """Any number of threads and signal handlers may take at once, each with a hand of its own."""

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self._receiver = Receiver(shared.hold.connection, forgets=True)
        self._flags = self._header.flags
        self._hands: dict[int, Hand] = {}  # all that we have looked at, by number
        self._usual = self._hand(0)
        if self._header.is_old and self._opening.fd >= 0:
            locks.try_lock(self._opening.fd, OLD_TAKING, shared=True)

    def take(self, taking: Taking, coder: Coder | None) -> Any:
        """The next item, or NOTHING. If its arena is new to us, this asks the daemon."""
        taking.inbox = self
        flags = self._flags
        hand = self._pick_up(taking) if 1 in flags.tobytes() else None
        if hand is None:
            hand = self._usual
            if not (claims.claim(hand.line, taking) and hand.is_ours and not flags[hand.number]):
                claims.release(hand.line, taking)
                hand = self._another_hand(taking)
            hand.note[:] = _NO_NOTE
            taking.hand = hand
            if not self._pipe.readinto(hand.note):
                taking.hand = None
                hand.line.pop(0)
                return NOTHING
            if self._header.words[IS_AWAITED]:
                self._shared.ring()
        note = hand.note.tobytes()
        key = note[:ID_IN_NOTE]
        slot = int.from_bytes(note[ID_IN_NOTE:])
        arena = self._receiver.arenas.get(key) or self._claim_arena(taking, hand, key)
        if slot >= arena.count:  # given back, the note would block all later ones for ever
            self._discard(taking, hand)
            raise NotFoundError("an item is lost: the queue's note of its place is damaged")
        while True:
            use = arena.view(slot)
            try:
                item = messages.unpack(use, coder)
            except Exception as error:
                if undecodable.takes_item(error, use, coder):
                    self._discard(taking, hand)
                    arena.hold(slot, use)
                raise
            earlier = taking.use  # its seat may be on the slot, and so must last until ours is
            taking.use = use
            if arena.hold(slot, use) and not self.is_inherited:
                flags[hand.number] = 0
                del earlier
                return item
            arena = self._claim_arena(taking, hand, key)

    def give_back(self, taking: Taking) -> None:
        hand = taking.hand
        if hand and hand.note != _NO_NOTE:
            if taking.use is not None:
                taking.use.finalize = Finalized.finalize  # or its death would free the slot
            self._flags[hand.number] = 1
        taking.hand = None
        taking.use = None
        for each in self._hands.copy().values():
            if self._flags[each.number] and claims.has(each.line, taking):
                self._let_go(each)
            claims.release(each.line, taking)  # a traceback may keep `taking` for long

    def _discard(self, taking: Taking, hand: Hand) -> None:
        self._flags[hand.number] = 0
        taking.hand = None

    def _claim_arena(self, taking: Taking, hand: Hand, key: bytes) -> ReadersArena:
        """The daemon may keep us waiting. If we are killed meanwhile, the item is not lost."""
        if self.is_inherited:
            raise ValueError("the note is the parent's")
        self._flags[hand.number] = 1
        if not self._shared.is_kept():
            self._shared.require_alive()
        try:
            return self._receiver.claim(arena_layout.id_of(self._shared.hold.version_id, key))
        except NotFoundError:
            self._discard(taking, hand)
            raise NotFoundError("an item is lost: the daemon no longer has its memory") from None

    # Hands

    def _hand(self, number: int) -> Hand:
        return self._hands.setdefault(number, Hand(number, self._header.hand(number)))

    def _claim(self, hand: Hand, taking: Taking) -> bool:
        """Get the hand for this call, from the other calls and from the other processes."""
        if not claims.claim(hand.line, taking):
            return False
        if not hand.is_ours:
            hand.is_ours = locks.try_lock(self._locks, FIRST_HAND + hand.number)
            if not hand.is_ours:
                claims.release(hand.line, taking)
                return False
        return True

    def _claim_empty(self, hand: Hand, taking: Taking) -> bool:
        if not self._claim(hand, taking):
            return False
        if self._flags[hand.number]:  # a note was given back in it a moment ago
            self._let_go(hand)
            claims.release(hand.line, taking)
            return False
        return True

    def _another_hand(self, taking: Taking) -> Hand:
        ours = [hand.number for hand in self._hands.copy().values() if hand.is_ours]
        for number in [*ours, *range(len(self._flags))]:
            hand = self._hand(number)
            if self._claim_empty(hand, taking):
                self._usual = hand
                return hand
        raise OutOfSpaceError(
            f"the queue has {len(self._flags)} consumers, its limit; close it in the idle ones"
        )

    def _pick_up(self, taking: Taking) -> Hand | None:
        """A hand whose note was given back, or whose consumer died while it asked the daemon."""
        for number in self._header.flagged():
            hand = self._hand(number)
            if not self._claim(hand, taking):
                continue
            if self._flags[number]:
                taking.hand = hand
                self._prefer(hand, taking)
                return hand
            self._let_go(hand)
            claims.release(hand.line, taking)
        return None

    def _prefer(self, hand: Hand, taking: Taking) -> None:
        """Swap our usual hand for this one, or we would end up with all of them."""
        usual = self._usual
        self._usual = hand
        if usual.is_ours and claims.claim(usual.line, taking):
            self._let_go(usual)
            claims.release(usual.line, taking)

    def _let_go(self, hand: Hand) -> None:
        hand.is_ours = False
        locks.unlock(self._locks, FIRST_HAND + hand.number)
