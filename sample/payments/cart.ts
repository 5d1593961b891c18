import { IsIn, IsNotEmpty, IsString, NotContains } from 'class-validator';

/** In cents. */
const PRICES = { book: 1200, lamp: 4500 };

/** Refuses what could not become an order, before any money moves. */
export class Cart {
  @IsString() @IsNotEmpty() @NotContains('\0') customer!: string;
  @IsIn(Object.keys(PRICES)) item!: string;

  /** The shop sets the price, whatever the client sends. */
  get amount(): number {
    return PRICES[this.item as keyof typeof PRICES];
  }
}
