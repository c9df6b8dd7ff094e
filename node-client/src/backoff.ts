const FIRST_DELAY_MS = 250;
const LONGEST_DELAY_MS = 30_000;
const HEALTHY_AFTER_MS = 60_000;

/** When a driver may start again. The wait doubles for as long as drivers keep dying young. */
export class Backoff {
  #delay = 0;
  #notBefore = 0;

  record(uptime: number, now: number): void {
    if (uptime >= HEALTHY_AFTER_MS) this.#delay = 0;
    this.#delay = Math.min(this.#delay * 2 || FIRST_DELAY_MS, LONGEST_DELAY_MS);
    this.#notBefore = now + this.#delay;
  }

  wait(now: number): number {
    return Math.max(this.#notBefore - now, 0);
  }
}
