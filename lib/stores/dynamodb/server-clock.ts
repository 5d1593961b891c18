/** A Date header counts whole seconds. */
const RESOLUTION = 1000;
/** How far a header may be off before this clock is blamed. Servers cache the header. */
const SLACK = 1000;

/**
 * DynamoDB's conditions cannot read its clock, but its replies are dated. This is the local clock,
 * which is finer, moved to DynamoDB's time whenever a reply shows it to be wrong.
 */
export class ServerClock {
  private offset = 0;

  readonly now = (): number => Date.now() + this.offset;

  /** `date` is the header of a reply that has just come, `elapsed` milliseconds after its request. */
  observe(date: string | undefined, elapsed: number): void {
    const ahead = this.now() - Date.parse(date ?? '');
    if (ahead < -SLACK || ahead > RESOLUTION + elapsed + SLACK) {
      this.offset += RESOLUTION / 2 - ahead;
    }
  }
}
