/** Where a member stands in a roster. */
export interface Place<T> {
  readonly member: T;
  previous: Place<T> | undefined;
  next: Place<T> | undefined;
}

/**
 * A linked list, for what comes and goes with each call. A Set under such churn leaves a trail of
 * outgrown tables, which keeps its former members alive until a full garbage collection.
 */
export class Roster<T> implements Iterable<T> {
  private head?: Place<T>;
  private tail?: Place<T>;

  get isEmpty(): boolean {
    return this.head === undefined;
  }

  add(member: T): Place<T> {
    const place: Place<T> = { member, previous: this.tail, next: undefined };
    if (this.tail) this.tail.next = place;
    else this.head = place;
    return (this.tail = place);
  }

  /** False if it had left already. */
  remove(place: Place<T>): boolean {
    const { previous, next } = place;
    if (!previous && place !== this.head) return false;
    if (previous) previous.next = next;
    else this.head = next;
    if (next) next.previous = previous;
    else this.tail = previous;
    place.previous = place.next = undefined;
    return true;
  }

  removeAll(): T[] {
    const members = [...this];
    while (this.head) this.remove(this.head);
    return members;
  }

  /** Over a copy, so that members may leave meanwhile. */
  [Symbol.iterator](): Iterator<T> {
    const members: T[] = [];
    for (let place = this.head; place; place = place.next) members.push(place.member);
    return members.values();
  }
}
