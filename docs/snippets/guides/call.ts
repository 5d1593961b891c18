import { BadGatewayException, Body, Controller, HttpException, Post } from '@nestjs/common';
import { CurrentAttempt, Idempotent, type Attempt } from 'nestjs-idempotency';

declare const FLIGHTS_URL: string;
declare const HOTELS_URL: string;

// #region reserve
async function reserve(url: string, trip: object, key: string): Promise<unknown> {
  const response = await fetch(url, {
    method: 'POST',
    headers: { 'Idempotency-Key': key, 'Content-Type': 'application/json' },
    body: JSON.stringify(trip),
    signal: AbortSignal.timeout(10_000),
  });
  const { status } = response;
  if ([400, 402, 404].includes(status)) throw new HttpException('Not booked', status); // final
  if (!response.ok) throw new BadGatewayException();
  return response.json();
}
// #endregion

@Controller('trips')
export class TripsController {
  // #region book
  @Post()
  @Idempotent({ required: true })
  async book(@Body() trip: object, @CurrentAttempt() attempt: Attempt) {
    const flight = await attempt.step('flight', () =>
      reserve(FLIGHTS_URL, trip, attempt.deriveKey('flight')),
    );
    const hotel = await attempt.step('hotel', () =>
      reserve(HOTELS_URL, trip, attempt.deriveKey('hotel')),
    );
    return { flight, hotel };
  }
  // #endregion
}
